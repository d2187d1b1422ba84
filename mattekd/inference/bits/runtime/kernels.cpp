// The layers of a binary network on one frame. This file is compiled once for each instruction
// set, which MATTEKD_AVX2, MATTEKD_AVX512, MATTEKD_NEON or MATTEKD_PORTABLE names.
#include "pictures.h"
#include "popcount.h"

namespace mattekd {

INLINE Floats sigmoid(Floats x) {
  const Floats power = clamp(x * -1.44269504f, -60, 60);
  const Floats shifted = power + ROUNDER;
  const Floats f = power - (shifted - ROUNDER);
  const Floats high = 5.5503272e-2f + f * (9.6760363e-3f + f * 1.3400432e-3f);
  const Floats fraction = 1.0000001f + f * (0.69314719f + f * (0.24022107f + f * high));
  return 1.f / (1.f + (Floats)((Ints)fraction + ((Ints)shifted << 23)));
}

INLINE uint8_t bits_above(Floats x, Floats threshold) {
#if defined(MATTEKD_AVX2) || defined(MATTEKD_AVX512)
  return _mm256_movemask_ps(_mm256_cmp_ps(x, threshold, _CMP_GT_OQ));
#else
  const Ints bits = (x > threshold) & Ints{1, 2, 4, 8, 16, 32, 64, 128};
  return bits[0] | bits[1] | bits[2] | bits[3] | bits[4] | bits[5] | bits[6] | bits[7];
#endif
}

INLINE Floats widen(const uint16_t* counts) {
#if defined(MATTEKD_AVX2) || defined(MATTEKD_AVX512)
  return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)counts)));
#else
  return __builtin_convertvector(__builtin_convertvector(*(const Shorts*)counts, Ints), Floats);
#endif
}

// Takes eight channels' sums, from `channel` on, of P pixels in a row.
template <int P>
INLINE void finish(const Convolution& c, int y, const int* xs, int channel, Floats* sums) {
  const Floats scale = load(c.scale + channel), offset = load(c.offset + channel);
  UNROLL for (int p = 0; p < P; p++) sums[p] = sums[p] * scale + offset;
  if (const int width = c.shortcut.channels; width > c.out.channels) {
    UNROLL for (int p = 0; p < P; p++) {
      const float* both = c.shortcut.at(y, xs[p]) + channel;
      sums[p] += 0.5f * (load(both) + load(both + width / 2));
    }
  } else if (width) {
    const float* row = c.shortcut.at(y, 0) + (channel < width ? channel : channel % width);
    UNROLL for (int p = 0; p < P; p++) sums[p] += load(row + xs[p] * c.shortcut.stride);
  }
  if (c.activation == PRELU) {
    const Floats slope = load(c.slope + channel), after = load(c.after + channel);
    UNROLL for (int p = 0; p < P; p++)
      sums[p] = (sums[p] > 0 ? sums[p] : sums[p] * slope) + after;
  } else if (c.activation == SIGMOID) {
    UNROLL for (int p = 0; p < P; p++) sums[p] = sigmoid(sums[p]);
  } else {
    UNROLL for (int p = 0; p < P; p++) sums[p] = 2 * sigmoid(2 * sums[p]) - 1;
  }
  if (c.gated) UNROLL for (int p = 0; p < P; p++) sums[p] *= c.where[y * c.out.width + xs[p]];
  if (c.addend.data) {
    const float* row = c.addend.at(y, 0) + channel;
    UNROLL for (int p = 0; p < P; p++) sums[p] += load(row + xs[p] * c.addend.stride);
  }
  // Only now: a tile may name a pixel twice, and the addend may be the output.
  float* row = c.out.at(y, 0) + channel;
  UNROLL for (int p = 0; p < P; p++) store(row + xs[p] * c.out.stride, sums[p]);
}

// Calls `tile` with the columns of P wanted pixels at a time. The last tile repeats its last one.
template <int P, typename Tile>
INLINE void each_tile(const Convolution& c, int y, Tile tile) {
  const float* where = c.where ? c.where + (long)y * c.out.width : nullptr;
  for (int x = 0; x < c.out.width;) {
    int xs[P], found = 0;
    for (; found < P && x < c.out.width; x++)
      if (!where || where[x] != 0) xs[found++] = x;
    if (!found) return;
    for (; found < P; found++) xs[found] = xs[found - 1];
    tile(xs);
  }
}

template <int P, int B>
INLINE void binary_blocks(const Convolution& c, const Signs& in, int y, const int* xs, int block) {
  const int k = c.kernel, top = y * c.step - k / 2;
  const Window window{k, k * in.stride, (in.width + 2) * in.stride};
  const uint8_t* pixels[P];
  UNROLL for (int p = 0; p < P; p++) pixels[p] = in.at(top, xs[p] * c.step - k / 2);
  uint16_t counts[P][B * BLOCK];
  const long block_size = (long)k * window.run * BLOCK * EXPANSION;
  count<P, B>(pixels, window, (const uint8_t*)c.weights + block * block_size, counts);

  const bool at_border = k > 1 && (top < 0 || top + k > in.height || xs[0] == 0 ||
                                   xs[P - 1] * c.step + k / 2 >= in.width);
  for (int lane = 0; lane < B * BLOCK && block * BLOCK + lane < c.out.channels; lane += 8) {
    const int channel = block * BLOCK + lane;
    Floats sums[P];
    UNROLL for (int p = 0; p < P; p++) sums[p] = widen(&counts[p][lane]);
    if (at_border) UNROLL for (int p = 0; p < P; p++)
      for (int tap = 0; tap < 9; tap++) {
        const unsigned row = top + tap / 3, column = xs[p] * c.step - 1 + tap % 3;
        if (row >= (unsigned)in.height || column >= (unsigned)in.width)
          sums[p] += load(c.padding + tap * c.out.channels + channel);
      }
    finish<P>(c, y, xs, channel, sums);
  }
}

// Makes V vectors of output channels, from `first` on.
template <int V>
INLINE void float_row(const Convolution& c, const Map& in, int y, int first) {
  constexpr int P = 8 / V;
  each_tile<P>(c, y, [&](const int* xs) __attribute__((always_inline)) {
    Floats sums[V][P] = {};
    const float* weights = (const float*)c.weights + first;
    for (int dy = 0; dy < c.kernel; dy++)
      for (int dx = 0; dx < c.kernel; dx++) {
        const float* pixels[P];
        const unsigned row = y * c.step - c.kernel / 2 + dy;
        UNROLL for (int p = 0; p < P; p++) {
          const unsigned column = xs[p] * c.step - c.kernel / 2 + dx;
          const bool inside = row < (unsigned)in.height && column < (unsigned)in.width;
          pixels[p] = inside ? in.at(row, column) : c.padding;
        }
        for (int channel = 0; channel < in.channels; channel++, weights += c.out.channels)
          UNROLL for (int p = 0; p < P; p++) UNROLL for (int v = 0; v < V; v++)
            sums[v][p] += load(weights + 8 * v) * pixels[p][channel];
      }
    UNROLL for (int v = 0; v < V; v++) finish<P>(c, y, xs, first + 8 * v, sums[v]);
  });
}

// Doubles a map bilinearly on the way, if the signs are larger than it.
template <int N>
INLINE void pack_row(const Map in, const Packing* to, int y) {
  const int width = to[0].signs.width, step = to[0].signs.stride;
  const bool doubles = width != in.width || to[0].signs.height != in.height;
  for (int channel = 0; channel < in.channels; channel += 8) {
    uint8_t* rows[N];
    Floats thresholds[N];
    UNROLL for (int n = 0; n < N; n++) {
      rows[n] = to[n].signs.at(y, 0) + to[n].first_byte + channel / 8;
      thresholds[n] = load(to[n].thresholds + channel);
    }
    const auto put = [&](int x, Floats values) __attribute__((always_inline)) {
      UNROLL for (int n = 0; n < N; n++) rows[n][x * step] = bits_above(values, thresholds[n]);
    };
    if (!doubles) {
      const float* row = in.at(y, 0) + channel;
      for (int x = 0; x < width; x++) put(x, load(row + x * in.stride));
      continue;
    }
    const float* near = in.at(y / 2, 0) + channel;
    const float* far = in.at(clamp(y / 2 + (y % 2 ? 1 : -1), 0, in.height - 1), 0) + channel;
    Floats left = 0.75f * load(near) + 0.25f * load(far);
    put(0, left);
    for (int x = 1; x < width; x += 2) {
      const int next = clamp(x / 2 + 1, 0, in.width - 1) * in.stride;
      const Floats right = 0.75f * load(near + next) + 0.25f * load(far + next);
      const Floats quarter = 0.25f * (right - left);
      put(x, left + quarter);
      if (x + 1 < width) put(x + 1, right - quarter);
      left = right;
    }
  }
}

// Lays out weights (channels, bytes), with a multiple of 16 channels, as `count` reads them.
static void arrange(const uint8_t* weights, int channels, int bytes, uint8_t* arranged) {
  for (int channel = 0; channel < channels; channel++)
    for (int byte = 0; byte < bytes; byte++)
      place_weight(arranged + (long)(channel / BLOCK) * bytes * BLOCK * EXPANSION, byte,
                   channel % BLOCK, weights[(long)channel * bytes + byte]);
}

static void pack(const Map& in, const Packing* to, int count) {
  EACH_ROW for (int y = 0; y < to->signs.height; y++)
    count == 1 ? pack_row<1>(in, to, y) : pack_row<2>(in, to, y);
}

// The sum is the number of signs that differ from their weights.
static void convolve_signs(const Signs& signs, const Convolution& convolution) {
  EACH_ROW for (int y = 0; y < convolution.out.height; y++) {
    const Convolution c = convolution;  // Copies, which no store can be suspected of changing.
    const Signs in = signs;
    const int blocks = (c.out.channels + BLOCK - 1) / BLOCK;
    if (blocks % 2)
      each_tile<8>(c, y, [&](const int* xs) __attribute__((always_inline)) {
        binary_blocks<8, 1>(c, in, y, xs, blocks - 1);
      });
    if (blocks > 1)
      each_tile<4>(c, y, [&](const int* xs) __attribute__((always_inline)) {
        for (int block = 0; block + 1 < blocks; block += 2)
          binary_blocks<4, 2>(c, in, y, xs, block);
      });
  }
}

// With 8 output channels or a multiple of 16, and weights (tap, input, output).
static void convolve_floats(const Map& map, const Convolution& convolution) {
  EACH_ROW for (int y = 0; y < convolution.out.height; y++) {
    const Convolution c = convolution;
    const Map in = map;
    if (c.out.channels == 8) float_row<1>(c, in, y, 0);
    for (int first = 0; first + 16 <= c.out.channels; first += 16) float_row<2>(c, in, y, first);
  }
}

// Averages 2x2 cells. An odd side is rounded up.
static void halve(const Map& from, const Map& to) {
  EACH_ROW for (int y = 0; y < to.height; y++) {
    const Map in = from, out = to;
    const float *upper = in.at(2 * y, 0), *lower = in.at(clamp(2 * y + 1, 0, in.height - 1), 0);
    for (int x = 0; x < out.width; x++) {
      const int left = 2 * x * in.stride, right = clamp(2 * x + 1, 0, in.width - 1) * in.stride;
      for (int c = 0; c < in.channels; c += 8)
        store(out.at(y, x) + c, 0.25f * (load(upper + left + c) + load(upper + right + c) +
                                         load(lower + left + c) + load(lower + right + c)));
    }
  }
}

// Doubles a map bilinearly. Its last row and column may be left out.
static void twice(const Map& from, const Map& to) {
  EACH_ROW for (int y = 0; y < to.height; y++) {
    const Map in = from, out = to;
    const float* near = in.at(y / 2, 0);
    const float* far = in.at(clamp(y / 2 + (y % 2 ? 1 : -1), 0, in.height - 1), 0);
    const auto column = [&](int place) { return mix(load(near + place), load(far + place), 0.25f); };
    for (int x = 0; x < out.width; x++) {
      const int own = x / 2 * in.stride;
      const int other = clamp(x / 2 + (x % 2 ? 1 : -1), 0, in.width - 1) * in.stride;
      for (int c = 0; c < in.channels; c += 8)
        store(out.at(y, x) + c, mix(column(own + c), column(other + c), 0.25f));
    }
  }
}

// Writes each channel's mean over the map into one pixel.
static void average(const Map& from, const Map& to) {
  const long pixels = (long)from.height * from.width;
  for (int c = 0; c < from.channels; c += 8) store(to.data + c, Floats{});
  for (const float* pixel = from.data; pixel < from.at(from.height, 0); pixel += from.stride)
    for (int c = 0; c < from.channels; c += 8)
      store(to.data + c, load(to.data + c) + load(pixel + c));
  for (int c = 0; c < from.channels; c += 8) store(to.data + c, load(to.data + c) / (float)pixels);
}

// value ← value × factor. Factors with a stride of 0 are the same for every pixel.
static void multiply(const Map& values, const Map& factors) {
  EACH_ROW for (int y = 0; y < values.height; y++) {
    const Map value = values, factor = factors;
    for (int x = 0; x < value.width; x++)
      for (int c = 0; c < value.channels; c += 8)
        store(value.at(y, x) + c, load(value.at(y, x) + c) * load(factor.at(y, x) + c));
  }
}

// A GRU's update: state ← state + gate × (candidate − state).
static void update_state(const Map& gates, const Map& candidates, const Map& states) {
  EACH_ROW for (int y = 0; y < states.height; y++) {
    const Map gate = gates, candidate = candidates, state = states;
    for (int x = 0; x < state.width; x++)
      for (int c = 0; c < state.channels; c += 8) {
        const Floats old = load(state.at(y, x) + c), change = load(candidate.at(y, x) + c) - old;
        store(state.at(y, x) + c, old + load(gate.at(y, x) + c) * change);
      }
  }
}

// mean ← mean + sigmoid(weights · |feature − mean| + offset) × (feature − mean), where a mean of 0
// first takes the feature's value. The channels are a multiple of 8.
static void smooth(const Map& features, const float* weights, float offset, const Map& means) {
  EACH_ROW for (int y = 0; y < means.height; y++) {
    const Map in = features, out = means;
    for (int x = 0; x < out.width; x++) {
      float *feature = in.at(y, x), *mean = out.at(y, x);
      Floats sums{};
      for (int c = 0; c < out.channels; c += 8) {
        const Floats now = load(feature + c), old = load(mean + c) == 0 ? now : load(mean + c);
        store(mean + c, old);
        sums += load(weights + c) * (now > old ? now - old : old - now);
      }
      float change = offset;
      UNROLL for (int lane = 0; lane < 8; lane++) change += sums[lane];
      const Floats share = sigmoid(change - Floats{});
      for (int c = 0; c < out.channels; c += 8)
        store(mean + c, load(mean + c) + share * (load(feature + c) - load(mean + c)));
    }
  }
}

const Kernels KERNELS = {
    NAME, GRANULE, EXPANSION, arrange, pack, convolve_signs, convolve_floats, halve, twice, average,
    multiply, update_state, smooth, take, present, shrink, measure, fit, keep_colours, lift,
};

}  // namespace mattekd
