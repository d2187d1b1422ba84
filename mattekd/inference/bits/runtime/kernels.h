// What the kernels work on, and the table through which they are called.
//
// Maps are (height, width, channels) floats. Channels are read and written eight at a time, so a
// map has room up to the next eight. Signs are one bit a channel, in a map with a border of one.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace mattekd {

constexpr int LANES = 8;   // Channels in a vector of floats.
constexpr int BLOCK = 16;  // Output channels whose bits are counted together.

inline thread_local int threads = 1;

struct Size {
  int height = 0, width = 0;
  bool operator==(Size other) const { return height == other.height && width == other.width; }
};

// `at` must be inlined, or the linker could keep a copy with instructions that a processor lacks.
struct Map : Size {
  float* data = nullptr;
  int channels = 0;
  int stride = 0;  // Floats from one pixel to the next.
  [[gnu::always_inline]] float* at(int y, int x) const {
    return data + ((long)y * width + x) * stride;
  }
};

struct Signs : Size {
  uint8_t* data;
  int stride;  // Bytes from one pixel to the next.
  [[gnu::always_inline]] uint8_t* at(int y, int x) const {
    return data + ((y + 1L) * (width + 2) + x + 1) * stride;
  }
};

// Where a map's signs go: from this byte of each pixel on, against these thresholds.
struct Packing {
  Signs signs;
  int first_byte;
  const float* thresholds;
};

enum Activation { PRELU, SIGMOID, TANH };

// out = activation(sum × scale + offset + shortcut) × gate + after + addend
struct Convolution {
  Map out;
  int kernel, step;
  Activation activation;
  const void* weights;
  // Binary: for each tap and channel, what to add when the tap is in the padding, whose bits say −1.
  // Float: the value of the padding for each input channel.
  const float* padding;
  const float *scale, *offset, *slope, *after;
  Map shortcut;  // Repeated if it is narrower than the output; if twice as wide, its halves' mean.
  Map addend;
  const float* where;  // One value a pixel. Pixels with 0 are skipped.
  bool gated;          // Whether that value is also the gate.
};

// The caller's frame and the place for its matte: either in bytes, or in planes of floats.
struct Frame : Size {
  const uint8_t* rgb = nullptr;
  size_t stride = 0;
  uint8_t *foreground = nullptr, *alpha = nullptr;
  const float* planes = nullptr;
  float* result = nullptr;
};

// A row or a column of a resized picture lies this share of the way between two of the source's.
struct Tap {
  int first, second;
  float share;
};

// kernels.cpp and pictures.h describe each.
struct Kernels {
  const char* name;
  int granule;    // The bytes of a pixel's signs are a multiple of this.
  int expansion;  // Arranged weights are this many times as large as packed ones.
  void (*arrange)(const uint8_t* weights, int channels, int bytes, uint8_t* arranged);
  void (*pack)(const Map& in, const Packing* to, int count);
  void (*convolve_signs)(const Signs& in, const Convolution&);
  void (*convolve_floats)(const Map& in, const Convolution&);
  void (*halve)(const Map& from, const Map& to);
  void (*twice)(const Map& from, const Map& to);
  void (*average)(const Map& from, const Map& to);
  void (*multiply)(const Map& values, const Map& factors);
  void (*update_state)(const Map& gates, const Map& candidates, const Map& states);
  void (*smooth)(const Map& features, const float* weights, float offset, const Map& means);
  void (*take)(const Frame&, const Map& image);
  void (*present)(const Frame&, const Map& output, const Map& image);
  void (*shrink)(const Frame&, const Tap* rows, const Tap* columns, const Map& image);
  void (*measure)(const Map& image, const Map& output, const float* box, const Map& means,
                  const Map& statistics);
  void (*fit)(const Map& statistics, const Map& slopes, const Map& means);
  void (*keep_colours)(const Map& image, const Map& output, const Map& weighted, const Map& lines);
  void (*lift)(const Frame&, const Tap* rows, const Tap* columns, const Map& lines, bool lean);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

// Returns the fastest that this processor runs, unless $MATTEKD_KERNELS names others.
const Kernels& choose_kernels();

}  // namespace mattekd
