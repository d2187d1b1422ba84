// A network and its refiner as programs of kernels, for shrunken frames of one size.
#pragma once

#include "program.h"
#include "resizing.h"

namespace mattekd {

// A subclass's constructor adds its layers to `program_`, from `image_` to `output_`.
class Network {
 public:
  virtual ~Network() = default;

  Size size() const { return image_; }
  void matte(const Frame& frame, double ratio);
  void reset();

 protected:
  Network(const Layers& layers, const Kernels& kernels, Size size, bool lean);

  // As model/blocks/binary_block.py. The addend joins the result.
  Map block(const std::string& name, Map x, const Map& shortcut, int step, const Map& addend = {});
  // Adds the deep guided filter's layers, which find its slopes.
  virtual Map slopes(Program& refiner, const Map& statistics) = 0;

  const Layers& layers_;
  const Kernels& kernels_;
  Program program_;
  Map image_, output_;
  Map guide_;       // The image at the output's size.
  Map statistics_;  // The refiner's. It makes a map of its own, if this is left empty.
  std::vector<Map> states_;

 private:
  std::unique_ptr<Program> refiner();

  const bool lean_;  // Whether the output has half the image's size, and only its alpha is refined.
  std::unique_ptr<Program> refiner_;  // Built for the first frame that needs it.
  Map lines_;
};

std::unique_ptr<Network> bimobilenet(const Layers& layers, const Kernels& kernels, Size size);
std::unique_ptr<Network> bimobilenet_small(const Layers& layers, const Kernels& kernels, Size size);

}  // namespace mattekd
