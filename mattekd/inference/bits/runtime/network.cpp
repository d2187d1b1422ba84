// What all variants share. It follows model/network.py and model/blocks/refiners.py.
#include "network.h"

#include <algorithm>

namespace mattekd {

Network::Network(const Layers& layers, const Kernels& kernels, Size size, bool lean)
    : layers_(layers), kernels_(kernels), program_(kernels), lean_(lean) {
  image_ = program_.new_map(size, 3, 4);
  guide_ = lean ? program_.halve(image_) : image_;
}

void Network::matte(const Frame& frame, double ratio) {
  if (ratio == 1)
    kernels_.take(frame, image_);
  else
    kernels_.shrink(frame, taps(frame.height, image_.height, 1 / ratio).data(),
                    taps(frame.width, image_.width, 1 / ratio).data(), image_);
  const bool refines = ratio != 1 || lean_;
  // Before the states move on, since building it can fail.
  if (refines && !refiner_) refiner_ = refiner();
  program_.run();
  if (!refines) return kernels_.present(frame, output_, image_);
  refiner_->run();
  kernels_.lift(frame, taps(guide_.height, frame.height).data(),
                taps(guide_.width, frame.width).data(), lines_, lean_);
}

void Network::reset() {
  for (const Map& state : states_) std::fill(state.data, state.at(state.height, 0), 0);
}

Map Network::block(const std::string& name, Map x, const Map& shortcut, int step,
                   const Map& addend) {
  x = program_.convolve_signs({x}, layers_.at(name + ".wide"), {.step = step, .shortcut = shortcut});
  return program_.convolve_signs({x}, layers_.at(name + ".narrow"),
                                 {.shortcut = x, .addend = addend});
}

// The deep guided filter, or the plain one if the file has no weights for it.
std::unique_ptr<Program> Network::refiner() {
  auto program = std::make_unique<Program>(kernels_);
  const bool learned = layers_.count("refiner.box");
  std::array<float, 9 * 4> box;
  for (int n = 0; n < 9 * 4; n++)
    box[n] = learned ? layers_.at("refiner.box").weights[n % 4 * 9 + n / 4] : 1.f / 9;

  const Map statistics = statistics_.data ? statistics_ : program->new_map(guide_, 8);
  lines_ = program->new_map(guide_, 8);
  program->add([this, box, statistics] {
    kernels_.measure(guide_, output_, box.data(), lines_, statistics);
  });
  const Map found = learned ? slopes(*program, statistics) : Map{};
  program->add([this, statistics, found] { kernels_.fit(statistics, found, lines_); });
  if (lean_)
    program->add([this, statistics] { kernels_.keep_colours(guide_, output_, statistics, lines_); });
  return program;
}

}  // namespace mattekd
