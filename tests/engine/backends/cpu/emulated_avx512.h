// Lets the AVX-512 kernels run on a CPU with only AVX2: the few instructions that simd.h uses, lane by lane, as
// Intel's manual defines them. It checks the kernels' logic, and says nothing of a real CPU's speed.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#define SIMD_EMULATED
#define __AVX512F__
#define __AVX512BW__
#if !defined(EMULATE_SKYLAKE)
#define __AVX512VNNI__
#define __AVX512BF16__
#endif

namespace emulated {

template <class To, class From, class Lane>
To lanes(From from, Lane lane) {
  To to;
  for (int i = 0; i < 16; ++i) to[i] = lane(from[i], i);
  return to;
}

inline float widen(short bfloat16) {
  uint32_t bits = uint32_t(uint16_t(bfloat16)) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return lanes<__m512>(c, [&](float sum, int i) { return std::fma(a[i], b[i], sum); });
}

inline __m512 dpbf16(__m512 sums, __m512bh a, __m512bh b) {
  return lanes<__m512>(sums, [&](float sum, int i) {
    for (int k : {2 * i + 1, 2 * i}) sum = std::fma(widen(__v32hi(a)[k]), widen(__v32hi(b)[k]), sum);
    return sum;
  });
}

inline __m512i dpbusd(__m512i sums, __m512i a, __m512i b) {
  return __m512i(lanes<__v16si>(__v16si(sums), [&](int sum, int i) {
    for (int k = 4 * i; k < 4 * i + 4; ++k) sum += __v64qu(a)[k] * int8_t(__v64qi(b)[k]);
    return sum;
  }));
}

inline __m512i maddubs(__m512i a, __m512i b) {
  __v32hi sums;
  for (int i = 0; i < 32; ++i) {
    int sum = 0;
    for (int k : {2 * i, 2 * i + 1}) sum += __v64qu(a)[k] * int8_t(__v64qi(b)[k]);
    sums[i] = short(std::clamp(sum, -32768, 32767));
  }
  return __m512i(sums);
}

inline __m512i madd(__m512i a, __m512i b) {
  return __m512i(lanes<__v16si>(__v16si(a), [&](int, int i) {
    return __v32hi(a)[2 * i] * __v32hi(b)[2 * i] + __v32hi(a)[2 * i + 1] * __v32hi(b)[2 * i + 1];
  }));
}

inline __m512 cvtph(__m256i halves) {
  return lanes<__m512>(__v16hu(halves), [](uint16_t half, int) { return _cvtsh_ss(half); });
}

inline __m256i cvtps(__m512 values) {
  return __m256i(lanes<__v16hu>(values, [](float value, int) { return _cvtss_sh(value, 0); }));
}

}  // namespace emulated

#undef _mm512_cvtps_ph
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_maddubs_epi16 emulated::maddubs
#define _mm512_madd_epi16 emulated::madd
#define _mm512_add_epi16(a, b) __m512i(__v32hu(a) + __v32hu(b))
#define _mm512_set1_epi16(value) __m512i(__v32hi{} + short(value))
#define _mm512_cvtph_ps emulated::cvtph
#define _mm512_cvtps_ph(values, rounding) emulated::cvtps(values)
#define _mm512_cvtepu16_epi32(halves) __builtin_convertvector(__v16hu(halves), __v16si)
#define _mm512_cvtepi32_epi8(words) __m128i(__builtin_convertvector(__v16si(words), __v16qi))
#define __builtin_cpu_supports(feature) 1
