// It follows model/architectures/bimobilenet.py and model/blocks/, layer for layer.
#include "network.h"

#include <algorithm>

namespace mattekd {

Network::Network(const Layers& layers, const Kernels& kernels, Size size)
    : layers_(layers), kernels_(kernels), program_(kernels), widened_mask_(size) {
  Map images[4] = {image_ = program_.new_map(size, 3, 4)};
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

void Network::matte(const Frame& frame, double ratio) {
  if (ratio == 1) {
    kernels_.take(frame, image_);
    program_.run();
    kernels_.present(frame, output_, image_);
    return;
  }
  if (!refiner_) refiner_ = refiner();
  kernels_.shrink(frame, taps(frame.height, image_.height, 1 / ratio).data(),
                  taps(frame.width, image_.width, 1 / ratio).data(), image_);
  program_.run();
  refiner_->run();
  kernels_.lift(frame, taps(image_.height, frame.height).data(),
                taps(image_.width, frame.width).data(), lines_);
}

void Network::reset() {
  for (const Map& state : states_) std::fill(state.data, state.at(state.height, 0), 0);
}

// Returns the features at strides 2 to 16.
std::vector<Map> Network::backbone() {
  Map x = program_.convolve_floats(image_, layers_.at("stem"), {.step = 2}), long_shortcut;
  std::vector<Map> features{x};
  for (int number = 1; number <= 17; number++) {
    const std::string block = "block" + std::to_string(number);
    const bool strided = number == 2 || number == 5 || number == 11;
    const Map shortcut = strided ? program_.halve(x) : x;
    x = program_.convolve_signs({x}, layers_.at(block + ".wide"),
                                {.step = strided ? 2 : 1, .shortcut = shortcut});
    x = program_.convolve_signs({x}, layers_.at(block + ".narrow"),
                                {.shortcut = x, .addend = long_shortcut});
    long_shortcut = strided ? shortcut : Map{};  // It goes round this block and the next.
    if (number == 3 || number == 9 || number == 17) features.push_back(x);
  }
  return features;
}

Network::Halves Network::aspp(const Map& x) {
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
Network::Halves Network::gru(const std::string& stage, const Halves& input, const float* mask) {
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
Map Network::gated(const std::string& name, const std::vector<Map>& maps, const float* mask,
                   Options options) {
  const Layer& wide = layers_.at(name + ".0");
  if (!mask) return program_.convolve_signs(maps, wide, options);
  const Layer& narrow = layers_.at(name + "_1x1.0");
  const std::vector<Packed> signs = program_.pack(maps, {&wide, &narrow});
  options.out = options.addend = program_.convolve(signs[1], narrow, options);
  options.where = mask, options.gated = true;
  return program_.convolve(signs[0], wide, options);
}

Map Network::last_stage(const std::vector<Map>& maps) {
  const Layer &wide = layers_.at("decode0.conv.0"), &narrow = layers_.at("decode0.conv_1x1.0");
  const std::vector<Packed> signs = program_.pack(maps, {&wide, &narrow});
  const Map scratch = program_.convolve(signs[1], narrow);
  const Map out = program_.convolve_floats(scratch, layers_.at("decode0.conv_1x1.1"));
  program_.convolve(signs[0], wide, {.out = scratch, .where = widened_mask_.row(0)});
  const Options on_edges{.out = out, .addend = out, .where = masks_[0].row(0), .gated = true};
  return program_.convolve_floats(scratch, layers_.at("decode0.conv.1"), on_edges);
}

// The deep guided filter, or the plain one if the file has no weights for it.
std::unique_ptr<Program> Network::refiner() {
  auto program = std::make_unique<Program>(kernels_);
  const bool learned = layers_.count("refiner.box");
  std::array<float, 9 * 4> box;
  for (int n = 0; n < 9 * 4; n++)
    box[n] = learned ? layers_.at("refiner.box").weights[n % 4 * 9 + n / 4] : 1.f / 9;

  const Map statistics = program->new_map(image_, 8);
  lines_ = program->new_map(image_, 8);
  program->add([this, box, statistics] {
    kernels_.measure(image_, output_, box.data(), lines_, statistics);
  });
  Map slopes;
  if (learned) {
    Map x = program->convolve_signs({statistics, hidden_}, layers_.at("refiner.conv.0"));
    x = program->convolve_signs({x}, layers_.at("refiner.conv.1"), {.out = x});
    slopes = program->convolve_floats(x, layers_.at("refiner.conv.2"));
  }
  program->add([this, statistics, slopes] { kernels_.fit(statistics, slopes, lines_); });
  return program;
}

}  // namespace mattekd
