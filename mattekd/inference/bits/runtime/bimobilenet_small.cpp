// It follows model/architectures/bimobilenet_small.py and model/blocks/residual_decoder.py.
#include "network.h"

namespace mattekd {
namespace {

constexpr int DEPTHS[] = {2, 3, 4}, STATISTICS = 8;

class SmallBiMobileNet : public Network {
 public:
  SmallBiMobileNet(const Layers& layers, const Kernels& kernels, Size size)
      : Network(layers, kernels, size, true) {
    const std::vector<Map> features = backbone();
    Map x = stage("decode4", weigh_by_scene(features[3]));
    for (int n = 3; n > 0; n--) {
      const std::string name = "decode" + std::to_string(n);
      const Map below = program_.twice(floats(x, name + ".squeeze.0"), features[n - 1]);
      x = stage(name, floats(features[n - 1], name + ".skip.0", {.shortcut = below}));
    }
    // The refiner reads its statistics and the hidden features as one map.
    joined_ = program_.new_map(x, STATISTICS + layers.at("decode0.0").outputs);
    Map hidden = statistics_ = joined_;
    hidden.data += statistics_.channels = STATISTICS;
    output_ = floats(floats(x, "decode0.0", {.out = hidden}), "project");
  }

 private:
  Map floats(const Map& x, const std::string& name, const Options& options = {}) {
    return program_.convolve_floats(x, layers_.at(name), options);
  }

  // Returns the features at strides 2 to 16.
  std::vector<Map> backbone() {
    std::vector<Map> features{floats(image_, "stem", {.step = 2})};
    int number = 0;
    const auto next_name = [&] { return "block" + std::to_string(++number); };
    for (int depth : DEPTHS) {
      Map x = block(next_name(), features.back(), program_.halve(features.back()), 2);
      while (--depth) x = block(next_name(), x, x, 1);
      features.push_back(x);
    }
    return features;
  }

  Map weigh_by_scene(const Map& x) {
    const Map mean = program_.new_map({1, 1}, x.channels);
    program_.add([this, x, mean] { kernels_.average(x, mean); });
    Map gate = floats(floats(mean, "aspp.weigh.0"), "aspp.weigh.1", {.activation = SIGMOID});
    gate.stride = 0;
    program_.add([this, x, gate] { kernels_.multiply(x, gate); });
    return x;
  }

  Map stage(const std::string& name, const Map& input) {
    const Map x = block(name + ".block", input, input, 1);
    const Map mean = states_.emplace_back(program_.new_map(x, x.channels));
    const Layer* change = &layers_.at(name + ".change");
    program_.add([this, x, change, mean] {
      kernels_.smooth(x, change->weights.data(), change->offset[0], mean);
    });
    return mean;
  }

  Map slopes(Program& refiner, const Map&) override {
    Map x = joined_;
    for (const char* name : {"refiner.conv.0", "refiner.conv.1", "refiner.conv.2"})
      x = refiner.convolve_floats(x, layers_.at(name));
    return x;
  }

  Map joined_;
};

}  // namespace

std::unique_ptr<Network> bimobilenet_small(const Layers& layers, const Kernels& kernels, Size size) {
  return std::make_unique<SmallBiMobileNet>(layers, kernels, size);
}

}  // namespace mattekd
