// Vectors that the compiler maps to whichever instruction set the kernels are built for.
#pragma once

#include "kernels.h"

#if defined(MATTEKD_AVX2) || defined(MATTEKD_AVX512)
#include <immintrin.h>
#elif defined(MATTEKD_NEON)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define EACH_ROW _Pragma("omp parallel for num_threads(threads) schedule(guided)")

namespace mattekd {

typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(16), aligned(2), may_alias));
typedef float Pixel __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t PixelInts __attribute__((vector_size(16)));

// Adding 1.5 × 2²³ to a small float leaves it, rounded, in the low bits of the sum.
constexpr float ROUNDER = 12582912.f;

INLINE Floats load(const float* from) { return *(const Floats*)from; }
INLINE Pixel load_pixel(const float* from) { return *(const Pixel*)from; }
INLINE void store(float* to, Floats values) { *(Floats*)to = values; }
INLINE void store(float* to, Pixel values) { *(Pixel*)to = values; }
INLINE int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

template <typename Vector>
INLINE Vector clamp(Vector x, float low, float high) {
  const Vector bottom = low - Vector{}, top = high - Vector{};
  x = x < top ? x : top;
  return x > bottom ? x : bottom;
}

}  // namespace mattekd
