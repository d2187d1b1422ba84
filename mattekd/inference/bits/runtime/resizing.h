// Bilinear resizing on PyTorch's grid, and the mask of edges that is made with it.
#pragma once

#include <vector>

#include "kernels.h"

namespace mattekd {

// As `safe_ratio` of mattekd/ratios.py: no rounding error may cost a side a pixel.
double safe_ratio(Size size, double ratio);

// For a side of `from` pixels that becomes one of `to`, which lie `step` apart in the source.
std::vector<Tap> taps(int from, int to, float step);
inline std::vector<Tap> taps(int from, int to) { return taps(from, to, float(from) / to); }

// One value a pixel.
struct Plane : Size {
  std::vector<float> values;
  explicit Plane(Size size = {}) : Size(size), values(size_t(size.height) * size.width) {}
  float* row(int y) { return &values[size_t(y) * width]; }
  const float* row(int y) const { return &values[size_t(y) * width]; }
};

void resize(const Plane& from, Plane& to);

// As `edge_mask` of model/blocks/decoder.py, on the last channel of residual‖alpha.
Plane find_edges(const Map& coarse);

// Makes `to` other than 0 wherever a 3x3 reaches a pixel of the mask.
void widen(const Plane& mask, Plane& to);

}  // namespace mattekd
