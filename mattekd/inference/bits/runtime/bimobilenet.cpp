// It follows model/architectures/bimobilenet.py and model/blocks/, layer for layer.
#include "network.h"

namespace mattekd {
namespace {

class BiMobileNet : public Network {
 public:
  BiMobileNet(const Layers& layers, const Kernels& kernels, Size size);

 private:
  using Halves = std::array<Map, 2>;

  std::vector<Map> backbone();
  Halves aspp(const Map& x);
  Halves gru(const std::string& stage, const Halves& input, const float* mask);
  Map gated(const std::string& name, const std::vector<Map>& maps, const float* mask, Options);
  Map last_stage(const std::vector<Map>& maps);
  Map slopes(Program& refiner, const Map& statistics) override;

  Map hidden_;
  Plane masks_[4], widened_mask_;  // The edges at strides 1 to 8, and what a 3x3 on them reads.
};

BiMobileNet::BiMobileNet(const Layers& layers, const Kernels& kernels, Size size)
    : Network(layers, kernels, size, false), widened_mask_(size) {
  Map images[4] = {image_};
  for (int n = 1; n < 4; n++) images[n] = program_.halve(images[n - 1]);
  for (int n = 0; n < 4; n++) masks_[n] = Plane(images[n]);

  const std::vector<Map> features = backbone();
  Halves x = gru("decode4", aspp(features[3]), nullptr);
  const Map coarse = program_.convolve_floats(
      program_.convolve_signs({x[0], x[1]}, layers.at("decode4.conv.0")), layers.at("project"));
  program_.add([this, coarse] {
    const Plane edges = find_edges(coarse);
    for (Plane& mask : masks_) resize(edges, mask);
    widen(masks_[0], widened_mask_);
  });
  for (int n = 3; n > 0; n--) {
    const std::string stage = "decode" + std::to_string(n);
    const float* mask = masks_[n].row(0);
    const Map joined =
        gated(stage + ".conv", {x[0], x[1], features[n - 1], images[n]}, mask, {.halves = true});
    x = gru(stage, halves_of(joined, layers.at(stage + ".conv.0")), mask);
  }
  hidden_ = last_stage({x[0], x[1], image_});
  output_ = program_.convolve_floats(hidden_, layers.at("project"));
}

// Returns the features at strides 2 to 16.
std::vector<Map> BiMobileNet::backbone() {
  Map x = program_.convolve_floats(image_, layers_.at("stem"), {.step = 2}), long_shortcut;
  std::vector<Map> features{x};
  for (int number = 1; number <= 17; number++) {
    const bool strided = number == 2 || number == 5 || number == 11;
    const Map shortcut = strided ? program_.halve(x) : x;
    x = block("block" + std::to_string(number), x, shortcut, strided ? 2 : 1, long_shortcut);
    long_shortcut = strided ? shortcut : Map{};  // It goes round this block and the next.
    if (number == 3 || number == 9 || number == 17) features.push_back(x);
  }
  return features;
}

BiMobileNet::Halves BiMobileNet::aspp(const Map& x) {
  const Layer &local = layers_.at("aspp.aspp1.0"), &whole = layers_.at("aspp.aspp2.0");
  const Map mean = program_.new_map({1, 1}, x.channels);
  program_.add([this, x, mean] { kernels_.average(x, mean); });
  Map gate = program_.convolve_signs({mean}, whole, {.halves = true, .activation = SIGMOID});
  gate.stride = 0;
  const Map y = program_.convolve_signs({x}, local, {.halves = true});
  program_.add([this, y, gate] { kernels_.multiply(y, gate); });
  return halves_of(y, local);
}

// The first half of the channels passes by.
BiMobileNet::Halves BiMobileNet::gru(const std::string& stage, const Halves& input, const float* mask) {
  const Map x = input[1], state = states_.emplace_back(program_.new_map(x, x.channels));
  const Map gates = gated(stage + ".gru.ih", {x, state}, mask, {.halves = true, .activation = SIGMOID});
  const Halves halves = halves_of(gates, layers_.at(stage + ".gru.ih.0"));
  const Map reset = halves[0], update = halves[1];
  program_.add([this, reset, state] { kernels_.multiply(reset, state); });
  const Map candidate = gated(stage + ".gru.hh", {x, reset}, mask, {.activation = TANH});
  program_.add([this, update, candidate, state] { kernels_.update_state(update, candidate, state); });
  return {input[0], state};
}

// The 1x1 branch everywhere, and the 3x3 branch added to it where the mask is not 0.
Map BiMobileNet::gated(const std::string& name, const std::vector<Map>& maps, const float* mask,
                       Options options) {
  const Layer& wide = layers_.at(name + ".0");
  if (!mask) return program_.convolve_signs(maps, wide, options);
  const Layer& narrow = layers_.at(name + "_1x1.0");
  const std::vector<Packed> signs = program_.pack(maps, {&wide, &narrow});
  options.out = options.addend = program_.convolve(signs[1], narrow, options);
  options.where = mask, options.gated = true;
  return program_.convolve(signs[0], wide, options);
}

Map BiMobileNet::last_stage(const std::vector<Map>& maps) {
  const Layer &wide = layers_.at("decode0.conv.0"), &narrow = layers_.at("decode0.conv_1x1.0");
  const std::vector<Packed> signs = program_.pack(maps, {&wide, &narrow});
  const Map scratch = program_.convolve(signs[1], narrow);
  const Map out = program_.convolve_floats(scratch, layers_.at("decode0.conv_1x1.1"));
  program_.convolve(signs[0], wide, {.out = scratch, .where = widened_mask_.row(0)});
  const Options on_edges{.out = out, .addend = out, .where = masks_[0].row(0), .gated = true};
  return program_.convolve_floats(scratch, layers_.at("decode0.conv.1"), on_edges);
}

Map BiMobileNet::slopes(Program& refiner, const Map& statistics) {
  Map x = refiner.convolve_signs({statistics, hidden_}, layers_.at("refiner.conv.0"));
  x = refiner.convolve_signs({x}, layers_.at("refiner.conv.1"), {.out = x});
  return refiner.convolve_floats(x, layers_.at("refiner.conv.2"));
}

}  // namespace

std::unique_ptr<Network> bimobilenet(const Layers& layers, const Kernels& kernels, Size size) {
  return std::make_unique<BiMobileNet>(layers, kernels, size);
}

}  // namespace mattekd
