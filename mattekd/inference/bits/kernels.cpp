// The layers of a binary network on one frame. native.py mirrors the structs.
//
// Maps are (height, width, channels) floats. Channels are read and written eight at a time, so a
// map has room up to the next eight. Signs are one bit a channel, in a map with a border of one.
#include "popcount.h"

typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(16), aligned(2), may_alias));

struct Map {
  float* data;
  int height, width, channels;
  int stride;  // Floats from one pixel to the next.
  float* at(int y, int x) const { return data + ((long)y * width + x) * stride; }
};

struct Signs {
  uint8_t* data;
  int height, width;
  int stride;  // Bytes from one pixel to the next.
  uint8_t* at(int y, int x) const { return data + ((y + 1L) * (width + 2) + x + 1) * stride; }
};

enum Activation { PRELU, SIGMOID, TANH };

// out = activation(sum × scale + offset + shortcut) × gate + after + addend
struct Convolution {
  Map out;
  int kernel, step, activation;
  const void* weights;
  // Binary: for each tap and channel, what to add when the tap is in the padding, whose bits say −1.
  // Float: the value of the padding for each input channel.
  const float* padding;
  const float *scale, *offset, *slope, *after;
  Map shortcut;  // Repeated if it is narrower than the output; if twice as wide, its halves' mean.
  Map addend;
  const float* where;  // One value a pixel. Pixels with 0 are skipped.
  int gated;           // Whether that value is also the gate.
};

static int threads = 1;
#define EACH_ROW _Pragma("omp parallel for num_threads(threads) schedule(guided)")

INLINE Floats load(const float* from) { return *(const Floats*)from; }
INLINE void store(float* to, Floats values) { *(Floats*)to = values; }
INLINE Floats all(float value) { return value - Floats{}; }
INLINE Floats at_most(Floats x, Floats top) { return x < top ? x : top; }
INLINE Floats at_least(Floats x, Floats bottom) { return x > bottom ? x : bottom; }
INLINE int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

INLINE Floats sigmoid(Floats x) {
  const Floats power = at_least(at_most(x * -1.44269504f, all(60)), all(-60));
  const Floats shifted = power + 12582912.f;  // 1.5 × 2²³: its low bits are now the rounded power.
  const Floats f = power - (shifted - 12582912.f);
  const Floats high = 5.5503272e-2f + f * (9.6760363e-3f + f * 1.3400432e-3f);
  const Floats fraction = 1.0000001f + f * (0.69314719f + f * (0.24022107f + f * high));
  return 1.f / (1.f + (Floats)((Ints)fraction + ((Ints)shifted << 23)));
}

INLINE uint8_t bits_above(Floats x, Floats threshold) {
#if defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(x, threshold, _CMP_GT_OQ));
#else
  const Ints bits = (x > threshold) & Ints{1, 2, 4, 8, 16, 32, 64, 128};
  return bits[0] | bits[1] | bits[2] | bits[3] | bits[4] | bits[5] | bits[6] | bits[7];
#endif
}

INLINE Floats widen(const uint16_t* counts) {
#if defined(__AVX2__)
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

template <int V>
INLINE void float_row(const Convolution& c, const Map& in, int y) {
  constexpr int P = 8 / V;
  each_tile<P>(c, y, [&](const int* xs) __attribute__((always_inline)) {
    Floats sums[V][P] = {};
    const float* weights = (const float*)c.weights;
    for (int dy = 0; dy < c.kernel; dy++)
      for (int dx = 0; dx < c.kernel; dx++) {
        const float* pixels[P];
        const unsigned row = y * c.step - c.kernel / 2 + dy;
        UNROLL for (int p = 0; p < P; p++) {
          const unsigned column = xs[p] * c.step - c.kernel / 2 + dx;
          const bool inside = row < (unsigned)in.height && column < (unsigned)in.width;
          pixels[p] = inside ? in.at(row, column) : c.padding;
        }
        for (int channel = 0; channel < in.channels; channel++, weights += 8 * V)
          UNROLL for (int p = 0; p < P; p++) UNROLL for (int v = 0; v < V; v++)
            sums[v][p] += load(weights + 8 * v) * pixels[p][channel];
      }
    UNROLL for (int v = 0; v < V; v++) finish<P>(c, y, xs, 8 * v, sums[v]);
  });
}

// Where a map's signs go: from this byte of each pixel on, against these thresholds.
struct Packing {
  Signs signs;
  int first_byte;
  const float* thresholds;
};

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

extern "C" {

void set_threads(int count) { threads = count; }
int granule() { return GRANULE; }
int expansion() { return EXPANSION; }

// Lays out weights (channels, bytes), with a multiple of 16 channels, as `count` reads them.
void arrange(const uint8_t* weights, int channels, int bytes, uint8_t* arranged) {
  for (int channel = 0; channel < channels; channel++)
    for (int byte = 0; byte < bytes; byte++)
      place_weight(arranged + (long)(channel / BLOCK) * bytes * BLOCK * EXPANSION, byte,
                   channel % BLOCK, weights[(long)channel * bytes + byte]);
}

void pack(const Map* in, const Packing* to, int count) {
  EACH_ROW for (int y = 0; y < to->signs.height; y++)
    count == 1 ? pack_row<1>(*in, to, y) : pack_row<2>(*in, to, y);
}

// The sum is the number of signs that differ from their weights.
void convolve_signs(const Signs* signs, const Convolution* convolution) {
  EACH_ROW for (int y = 0; y < convolution->out.height; y++) {
    const Convolution c = *convolution;  // Copies, which no store can be suspected of changing.
    const Signs in = *signs;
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

// With 8 or 16 output channels, and weights (tap, input, output).
void convolve_floats(const Map* map, const Convolution* convolution) {
  EACH_ROW for (int y = 0; y < convolution->out.height; y++) {
    const Convolution c = *convolution;
    const Map in = *map;
    c.out.channels == 8 ? float_row<1>(c, in, y) : float_row<2>(c, in, y);
  }
}

// Averages 2x2 cells. An odd side is rounded up.
void halve(const Map* from, const Map* to) {
  EACH_ROW for (int y = 0; y < to->height; y++) {
    const Map in = *from, out = *to;
    const float *upper = in.at(2 * y, 0), *lower = in.at(clamp(2 * y + 1, 0, in.height - 1), 0);
    for (int x = 0; x < out.width; x++) {
      const int left = 2 * x * in.stride, right = clamp(2 * x + 1, 0, in.width - 1) * in.stride;
      for (int c = 0; c < in.channels; c += 8)
        store(out.at(y, x) + c, 0.25f * (load(upper + left + c) + load(upper + right + c) +
                                         load(lower + left + c) + load(lower + right + c)));
    }
  }
}

// A GRU's reset: gate ← gate × state.
void reset_state(const Map* gates, const Map* states) {
  EACH_ROW for (int y = 0; y < states->height; y++) {
    const Map gate = *gates, state = *states;
    for (int x = 0; x < state.width; x++)
      for (int c = 0; c < state.channels; c += 8)
        store(gate.at(y, x) + c, load(gate.at(y, x) + c) * load(state.at(y, x) + c));
  }
}

// A GRU's update: state ← state + gate × (candidate − state).
void update_state(const Map* gates, const Map* candidates, const Map* states) {
  EACH_ROW for (int y = 0; y < states->height; y++) {
    const Map gate = *gates, candidate = *candidates, state = *states;
    for (int x = 0; x < state.width; x++)
      for (int c = 0; c < state.channels; c += 8) {
        const Floats old = load(state.at(y, x) + c), change = load(candidate.at(y, x) + c) - old;
        store(state.at(y, x) + c, old + load(gate.at(y, x) + c) * change);
      }
  }
}

// Planes (3, height, width) to a map.
void interleave(const float* planes, const Map* to) {
  EACH_ROW for (int y = 0; y < to->height; y++) {
    const Map out = *to;
    const long plane = (long)out.height * out.width;
    const float* row = planes + (long)y * out.width;
    for (int x = 0; x < out.width; x++)
      UNROLL for (int c = 0; c < 3; c++) out.at(y, x)[c] = row[c * plane + x];
  }
}

// A map of residual‖alpha and the image to planes (4, height, width) of foreground‖alpha.
void present(const Map* outputs, const Map* images, float* planes) {
  EACH_ROW for (int y = 0; y < images->height; y++) {
    const Map output = *outputs, image = *images;
    const long plane = (long)image.height * image.width;
    float* row = planes + (long)y * image.width;
    for (int x = 0; x < image.width; x++) {
      const Floats colour = (Floats)((Ints)load(image.at(y, x)) & Ints{-1, -1, -1});
      const Floats result = at_least(at_most(load(output.at(y, x)) + colour, all(1)), all(0));
      UNROLL for (int c = 0; c < 4; c++) row[c * plane + x] = result[c];
    }
  }
}
}
