// A list of kernel calls on buffers of fixed sizes, built once and run for every frame.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "file.h"
#include "kernels.h"

namespace mattekd {

// The signs of some maps, each of which begins at a whole byte.
struct Packed {
  Signs signs;
  std::vector<int> widths;
};

// How a convolution is run. `Convolution` has the formula.
struct Options {
  int step = 1;
  bool halves = false;  // Each half of the output begins at a multiple of eight: see `halves_of`.
  Activation activation = PRELU;
  Map out = {};  // A new map, if none is given.
  Map shortcut = {}, addend = {};
  const float* where = nullptr;
  bool gated = false;
};

class Program {
 public:
  explicit Program(const Kernels& kernels) : kernels_(kernels) {}

  void run() const;
  void add(std::function<void()> step);

  // Returns zeros. A stride that is no multiple of eight suits only a map that no layer writes.
  Map new_map(Size size, int channels, int stride = 0);
  Map halve(const Map& source);
  // Doubles a map bilinearly, and keeps as much as fits the size.
  Map twice(const Map& source, Size size);
  // Takes the signs of the joined maps for one layer or two, at the size of the last map.
  std::vector<Packed> pack(const std::vector<Map>& maps, const std::vector<const Layer*>& layers);
  Map convolve(const Packed& source, const Layer& layer, const Options& options = {});
  Map convolve_floats(const Map& source, const Layer& layer, const Options& options = {});
  // Packs and convolves.
  Map convolve_signs(const std::vector<Map>& maps, const Layer& layer, const Options& options = {});

 private:
  struct Free {
    void operator()(void* buffer) const;
  };

  template <typename Number>
  Number* zeros(size_t count);
  float* spread(const std::vector<float>& values, const std::vector<int>& widths, float filler = 0);
  Convolution describe(Size input, const Layer& layer, const Options& options);

  const Kernels& kernels_;
  std::vector<std::function<void()>> steps_;
  std::vector<std::unique_ptr<void, Free>> buffers_;
};

std::array<Map, 2> halves_of(const Map& output, const Layer& layer);

}  // namespace mattekd
