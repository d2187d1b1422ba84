// The part of the kernels that differs by instruction set: counting the bits in which a few
// pixels' signs differ from the weights of a few blocks of 16 output channels.
#pragma once

#include <string.h>

#include "vectors.h"

namespace mattekd {

// The signs under a kernel are `rows` runs of `run` bytes, `pitch` bytes apart.
struct Window {
  int rows, run, pitch;
};

#if defined(MATTEKD_AVX2)

#define KERNELS avx2_kernels
constexpr const char* NAME = "avx2";

// There is no vector popcount, so a byte of signs picks a table of its two nibbles' distances from
// all sixteen, and one shuffle looks up the weights' nibbles: 128 products in two instructions.
constexpr int GRANULE = 1, EXPANSION = 2;

struct Tables {
  alignas(32) uint8_t of[256][32];
  constexpr Tables() : of() {
    for (int signs = 0; signs < 256; signs++)
      for (int nibble = 0; nibble < 16; nibble++) {
        of[signs][nibble] = __builtin_popcount((signs & 15) ^ nibble);
        of[signs][16 + nibble] = __builtin_popcount((signs >> 4) ^ nibble);
      }
  }
};
static constexpr Tables TABLES;

INLINE void place_weight(uint8_t* block, int byte, int channel, uint8_t bits) {
  block[32 * byte + channel] = bits & 15;
  block[32 * byte + 16 + channel] = bits >> 4;
}

template <int P, int B>
INLINE void count(const uint8_t* const* pixels, Window window, const uint8_t* weights,
                  uint16_t (*counts)[B * BLOCK]) {
  constexpr int STEPS_IN_A_BYTE = 255 / 4;
  const int block_size = window.rows * window.run * 32;
  int row = 0, byte = 0;
  for (bool first = true; row < window.rows; first = false) {
    __m256i sums[P][B] = {};
    for (int room = STEPS_IN_A_BYTE; room > 0 && row < window.rows;) {
      const int steps = window.run - byte < room ? window.run - byte : room;
      const long start = (long)row * window.pitch + byte;
      for (long at = start; at < start + steps; at++, weights += 32) {
        __m256i nibbles[B];
        UNROLL for (int b = 0; b < B; b++)
          nibbles[b] = _mm256_loadu_si256((const __m256i*)(weights + b * block_size));
        UNROLL for (int p = 0; p < P; p++) {
          const __m256i table = _mm256_load_si256((const __m256i*)TABLES.of[pixels[p][at]]);
          UNROLL for (int b = 0; b < B; b++)
            sums[p][b] = _mm256_add_epi8(sums[p][b], _mm256_shuffle_epi8(table, nibbles[b]));
        }
      }
      room -= steps;
      if ((byte += steps) == window.run) byte = 0, row++;
    }
    UNROLL for (int p = 0; p < P; p++) UNROLL for (int b = 0; b < B; b++) {
      __m256i* total = (__m256i*)&counts[p][b * BLOCK];
      const __m256i both =
          _mm256_add_epi16(_mm256_cvtepu8_epi16(_mm256_castsi256_si128(sums[p][b])),
                           _mm256_cvtepu8_epi16(_mm256_extracti128_si256(sums[p][b], 1)));
      _mm256_storeu_si256(total, first ? both : _mm256_add_epi16(both, _mm256_loadu_si256(total)));
    }
  }
}

#elif defined(MATTEKD_AVX512)

#define KERNELS avx512_kernels
constexpr const char* NAME = "avx512";
constexpr int GRANULE = 4, EXPANSION = 1;
typedef uint32_t Words __attribute__((vector_size(64), aligned(1), may_alias));
typedef uint16_t Counts __attribute__((vector_size(32), aligned(2), may_alias));

INLINE void place_weight(uint8_t* block, int byte, int channel, uint8_t bits) {
  block[byte / 4 * 64 + 4 * channel + byte % 4] = bits;
}

INLINE Words popcount(Words words) {
#if defined(__AVX512VPOPCNTDQ__)
  return (Words)_mm512_popcnt_epi32((__m512i)words);
#else  // To test all but that one instruction on a processor that lacks it.
  for (int lane = 0; lane < BLOCK; lane++) words[lane] = __builtin_popcount(words[lane]);
  return words;
#endif
}

template <int P, int B>
INLINE void count(const uint8_t* const* pixels, Window window, const uint8_t* weights,
                  uint16_t (*counts)[B * BLOCK]) {
  const int block_size = window.rows * window.run * BLOCK;
  Words sums[P][B] = {};
  for (int row = 0; row < window.rows; row++)
    for (int byte = 0; byte < window.run; byte += 4, weights += 64)
      UNROLL for (int p = 0; p < P; p++) {
        uint32_t signs;
        memcpy(&signs, pixels[p] + row * window.pitch + byte, 4);
        UNROLL for (int b = 0; b < B; b++)
          sums[p][b] += popcount(*(const Words*)(weights + b * block_size) ^ signs);
      }
  UNROLL for (int p = 0; p < P; p++) UNROLL for (int b = 0; b < B; b++)
    *(Counts*)&counts[p][b * BLOCK] = __builtin_convertvector(sums[p][b], Counts);
}

#else

#if defined(MATTEKD_NEON)
#define KERNELS neon_kernels
constexpr const char* NAME = "neon";
#else
#define KERNELS portable_kernels
constexpr const char* NAME = "portable";
#endif
constexpr int GRANULE = 1, EXPANSION = 1;

INLINE void place_weight(uint8_t* block, int byte, int channel, uint8_t bits) {
  block[BLOCK * byte + channel] = bits;
}

template <int P, int B>
INLINE void count(const uint8_t* const* pixels, Window window, const uint8_t* weights,
                  uint16_t (*counts)[B * BLOCK]) {
  const int block_size = window.rows * window.run * BLOCK;
  memset(counts, 0, P * sizeof *counts);
#if defined(MATTEKD_NEON)
  constexpr int STEPS_IN_A_BYTE = 255 / 8;
  for (int row = 0; row < window.rows; row++)
    for (int byte = 0; byte < window.run;) {
      uint8x16_t sums[P][B] = {};
      for (int room = STEPS_IN_A_BYTE; room && byte < window.run; room--, byte++, weights += BLOCK)
        UNROLL for (int p = 0; p < P; p++) {
          const uint8x16_t signs = vld1q_dup_u8(pixels[p] + row * window.pitch + byte);
          UNROLL for (int b = 0; b < B; b++)
            sums[p][b] += vcntq_u8(signs ^ vld1q_u8(weights + b * block_size));
        }
      UNROLL for (int p = 0; p < P; p++) UNROLL for (int b = 0; b < B; b++) {
        uint16_t* total = &counts[p][b * BLOCK];
        vst1q_u16(total, vaddw_u8(vld1q_u16(total), vget_low_u8(sums[p][b])));
        vst1q_u16(total + 8, vaddw_high_u8(vld1q_u16(total + 8), sums[p][b]));
      }
    }
#else
  for (int row = 0; row < window.rows; row++)
    for (int byte = 0; byte < window.run; byte++, weights += BLOCK)
      for (int p = 0; p < P; p++)
        for (int b = 0; b < B; b++)
          for (int channel = 0; channel < BLOCK; channel++) {
            uint8_t bits = pixels[p][row * window.pitch + byte] ^ weights[b * block_size + channel];
            bits = (bits & 0x55) + (bits >> 1 & 0x55);
            bits = (bits & 0x33) + (bits >> 2 & 0x33);
            counts[p][b * BLOCK + channel] += (bits & 15) + (bits >> 4);
          }
#endif
}

#endif

}  // namespace mattekd
