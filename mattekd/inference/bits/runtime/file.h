// Reading a .bits file. docs/deploying.md describes the format, and export/bits.py writes it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace mattekd {

// A convolution with all that is folded into it. The parts that it does not have are empty.
struct Layer {
  int outputs = 0, side = 0;
  std::vector<uint8_t> bits;
  std::vector<float> threshold, weights, padding, scale, offset, slope, after;
};

using Layers = std::map<std::string, Layer>;

struct File {
  Layers layers;
  int frame_size = 512;
  bool is_small = false;  // Whether it holds bimobilenet_small, and not bimobilenet.
};

// Returns only a file that holds exactly the layers of a variant, so its shapes can be trusted.
File read_file(const std::string& path);

}  // namespace mattekd
