// bimobilenet and its refiner as programs of kernels, for shrunken frames of one size.
#pragma once

#include "program.h"
#include "resizing.h"

namespace mattekd {

class Network {
 public:
  Network(const Layers& layers, const Kernels& kernels, Size size);

  Size size() const { return image_; }
  void matte(const Frame& frame, double ratio);
  void reset();

 private:
  using Halves = std::array<Map, 2>;

  std::vector<Map> backbone();
  Halves aspp(const Map& x);
  Halves gru(const std::string& stage, const Halves& input, const float* mask);
  Map gated(const std::string& name, const std::vector<Map>& maps, const float* mask, Options);
  Map last_stage(const std::vector<Map>& maps);
  std::unique_ptr<Program> refiner();

  const Layers& layers_;
  const Kernels& kernels_;
  Program program_;
  std::unique_ptr<Program> refiner_;  // Built for the first frame that needs it.
  Map image_, hidden_, output_, lines_;
  std::vector<Map> states_;
  Plane masks_[4], widened_mask_;  // The edges at strides 1 to 8, and what a 3x3 on them reads.
};

}  // namespace mattekd
