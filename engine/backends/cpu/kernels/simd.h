// SIMD primitives. They are built on AVX-512, on AVX2, or else on the compiler's portable vector extensions with a few
// NEON instructions. A vector has kLanes lanes of 32 bits. Only this file and amx.h use an instruction set directly.
//
// Everything is built with -ffp-contract=off, and multiply-adds are fused only through fma(). So a value is rounded the
// same way in every variant of a kernel that computes it, which batch invariance needs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define SIMD_AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SIMD_AVX2
#endif
#if defined(SIMD_AVX512) || defined(SIMD_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#define SIMD_NEON  // the portable code, but for a few instructions that compilers do not find
#include <arm_neon.h>
#endif

#if defined(SIMD_AVX512) && defined(__AVX512BF16__) && defined(__AVX512VNNI__) && defined(__linux__) && \
    (defined(__AMX_TILE__) || defined(__AMXTILE__))  // the second is an older Clang's
#define SIMD_AMX
#endif

#if defined(__OPTIMIZE__)
#define INLINE inline __attribute__((always_inline))
#else
#define INLINE inline
#endif
#define UNROLL _Pragma("GCC unroll 64")

namespace simd {

#if defined(SIMD_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
constexpr const char* kInstructionSet = "avx512";
#elif defined(SIMD_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
constexpr const char* kInstructionSet = "avx2";
#else
constexpr int kLanes = 4, kRegisters = 16;
constexpr const char* kInstructionSet = "portable";
#endif

// Zen 5 keeps far more reads in flight than Zen 4. It is detected by an extension, because GCC 12 takes both for Zen 3.
#if defined(__AVX512VP2INTERSECT__)
constexpr bool kZen5 = true;
#else
constexpr bool kZen5 = false;
#endif

#if defined(SIMD_AMX)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

// Intel's CPUs with AVX-512 are nearly all Xeons. They are detected by the lack of SSE4a, which only AMD has.
#if defined(SIMD_AVX512) && !defined(__SSE4A__)
constexpr bool kXeon = true;
#else
constexpr bool kXeon = false;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));   // two values in each lane
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));  // 16 bits for each lane of the types above

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Returns whether this CPU has the instructions that the kernels were built for.
inline bool cpu_is_supported() {
  bool present = true;
#if defined(SIMD_AVX512)
  present &= __builtin_cpu_supports("avx512bw") != 0;
#elif defined(SIMD_AVX2)
  present &= __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
#if defined(__AVX512VNNI__)
  present &= __builtin_cpu_supports("avx512vnni") != 0;
#endif
#if defined(__AVX512BF16__)
  present &= __builtin_cpu_supports("avx512bf16") != 0;
#endif
  return present;
}

// Tells the CPU that this thread is in a spin loop.
INLINE void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Loads, broadcasts and shuffles

template <class V>
INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V, class T, size_t... Lane>
INLINE V repeat(T value, std::index_sequence<Lane...>) {
  return V{(void(Lane), value)...};
}
INLINE Floats splat(float value) { return repeat<Floats>(value, std::make_index_sequence<kLanes>()); }
// Broadcasts four bytes. It loads them as a float, because on AMD's CPUs an integer broadcast also occupies an ALU.
INLINE Words splat_word(const void* from) { return Words(splat(load_as<float>(from))); }

template <size_t... Lane>
INLINE Ints lane_indices(std::index_sequence<Lane...>) {
  return Ints{Lane...};
}
INLINE Ints lane_indices() { return lane_indices(std::make_index_sequence<kLanes>()); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class V, size_t... Lane>
INLINE V shuffle_xor(V v, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(v, Ints{(Lane ^ Distance)...});
#endif
}
template <int Distance, class V>
INLINE V shuffle_xor(V v) {
  return shuffle_xor<Distance>(v, std::make_index_sequence<kLanes>());
}

// Replaces each byte, which must be below 16, by that entry of a table of sixteen bytes.
INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
#if defined(SIMD_AVX512) && !defined(SIMD_EMULATED)
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(table)), __m512i(indices)));
#elif defined(SIMD_AVX2)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(table)), __m256i(indices)));
#elif defined(SIMD_NEON)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
#else
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_as<Words>(bytes);
#endif
}

// Returns the smaller of each pair of unsigned bytes.
INLINE Words min_bytes(Words a, Words b) {
#if defined(SIMD_AVX512) && !defined(SIMD_EMULATED)  // GCC would compare and blend
  return Words(_mm512_min_epu8(__m512i(a), __m512i(b)));
#elif defined(SIMD_AVX2)
  return Words(_mm256_min_epu8(__m256i(a), __m256i(b)));
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  return Words(Bytes(a) < Bytes(b) ? Bytes(a) : Bytes(b));
#endif
}

// Arithmetic

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(SIMD_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SIMD_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SIMD_NEON)
  return vfmaq_f32(c, a, b);
#elif defined(__FP_FAST_FMAF)
  UNROLL for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// max and min return b in the lanes where either operand is NaN.
#if defined(SIMD_AVX512) && !defined(SIMD_EMULATED)  // GCC would compare and blend
INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(SIMD_AVX2)
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#else
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
#endif
INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }
INLINE Shorts max(Shorts a, Shorts b) { return a > b ? a : b; }
INLINE Shorts min(Shorts a, Shorts b) { return a < b ? a : b; }
INLINE Floats clamp(Floats v, float low, float high) { return min(max(v, splat(low)), splat(high)); }
INLINE Floats abs(Floats v) { return Floats(Words(v) & 0x7fffffffu); }
INLINE Floats round(Floats v) { return (v + 0x1.8p23f) - 0x1.8p23f; }  // to even, for |v| < 2^22
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Ints to_ints(Floats v) { return __builtin_convertvector(v, Ints); }
INLINE Floats reciprocal_or_zero(Floats v) { return abs(v) > 1e-30f ? 1 / v : Floats{}; }

// Rounds to the nearest integer, with ties to even, for |v| < 2^22.
INLINE Ints round_to_ints(Floats v) {
#if defined(SIMD_AVX2)
  return Ints(_mm256_cvtps_epi32(v));
#elif defined(SIMD_AVX512) && !defined(SIMD_EMULATED)
  return Ints(_mm512_maskz_cvtps_epi32(0xffff, v));
#else
  return Ints(Words(v + 0x1.8p23f) - 0x4b400000u);
#endif
}

INLINE Floats sqrt(Floats v) {
  UNROLL for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Gives each lane the sum of all lanes that are a multiple of MinDistance away from it, including itself.
template <int Distance = kLanes / 2, int MinDistance = 1, class V>
INLINE V butterfly_sum(V v) {
  if constexpr (Distance < MinDistance) return v;
  else return butterfly_sum<Distance / 2, MinDistance>(v + shuffle_xor<Distance>(v));
}
INLINE float reduce_sum(Floats v) { return butterfly_sum(v)[0]; }

template <int Distance = kLanes / 2>
INLINE float reduce_max(Floats v) {
  if constexpr (Distance == 0) return v[0];
  else return reduce_max<Distance / 2>(max(v, shuffle_xor<Distance>(v)));
}

// Gives the low half of each lane the largest of all low halves, and the high half the largest of all high halves.
template <int Distance = kLanes / 2>
INLINE Shorts reduce_max_of_halves(Shorts v) {
  if constexpr (Distance == 0) return v;
  else return reduce_max_of_halves<Distance / 2>(max(v, Shorts(shuffle_xor<Distance>(Ints(v)))));
}

// Returns v * fractions / kFractionOne, rounded to the nearest integer.
constexpr float kFractionOne = 1 << 15;
INLINE Shorts multiply_fraction(Shorts v, Shorts fractions) {
#if defined(SIMD_AVX512) && !defined(SIMD_EMULATED)
  return Shorts(_mm512_mulhrs_epi16(__m512i(v), __m512i(fractions)));
#elif defined(SIMD_AVX2)
  return Shorts(_mm256_mulhrs_epi16(__m256i(v), __m256i(fractions)));
#else
  for (int i = 0; i < 2 * kLanes; ++i) v[i] = int16_t((v[i] * fractions[i] + (1 << 14)) >> 15);
  return v;
#endif
}

// Evaluates a polynomial whose terms are given from the highest power down.
template <class... Terms>
INLINE Floats polynomial(Floats x, float highest, Terms... others) {
  Floats sum = splat(highest);
  ((sum = fma(sum, x, splat(others))), ...);
  return sum;
}

// Computes e^x as 2^exponent * e^remainder, to within 4 ulp. Below -80 it returns exactly 0, to avoid subnormals.
INLINE Floats exp(Floats x) {
  constexpr float kShift = 0x1.8p23f + 127;  // adding this rounds to an integer, and adds a float's exponent bias
  Floats bounded = clamp(x, -80, 88);
  Floats shifted = fma(bounded, splat(1.44269504f), splat(kShift));
  Floats exponent = shifted - kShift;
  // Subtracts exponent * ln 2, with ln 2 in two parts for precision.
  Floats remainder = fma(exponent, splat(2.12194440e-4f), fma(exponent, splat(-0.693359375f), bounded));
  // The terms are those of a minimax polynomial.
  const Floats series = polynomial(remainder, .008290272f, .04189816f, .16667639f, .49999148f, .9999997f, 1.f);
  return x < -80.f ? Floats{} : series * Floats(Words(shifted) << 23);
}

// Computes 2^x for x < 64 with a minimax polynomial. Its relative error is below 0.2 % if Rough, and otherwise below
// 4e-6. Below -64, and for NaN, it returns exactly 0.
template <bool Rough = false>
INLINE Floats exp2(Floats x) {
#if defined(SIMD_AVX512) && defined(__AVX512DQ__) && !defined(SIMD_EMULATED)
  const Floats fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Floats power = Rough ? polynomial(fraction, .33718766f, .65763896f, 1.001724f)
                             : polynomial(fraction, .013534179f, .052011493f, .24144269f, .69300386f, 1.0000026f);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-64), _CMP_GE_OQ), power, x);
#else
  constexpr float kShift = 0x1.8p23f;  // adding this leaves the nearest integer in the lowest bits
  const Floats shifted = x + kShift;
  const Floats remainder = x - (shifted - kShift);
  const Floats power = Rough ? polynomial(remainder, .23842894f, .70344801f, 1.00044314f)
                             : polynomial(remainder, .009570102f, .05591786f, .24024744f, .69312181f, .99999926f);
  return Floats((Words(power) + (Words(shifted) << 23)) & Words(x >= -64.f));
#endif
}

// Storage types. load() converts kLanes elements to float, and store() rounds to the nearest element.

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Float8 {  // e4m3fn
  int8_t bits;
};
constexpr float kMaxFloat8 = 448;

INLINE Floats load(const float* from) { return load_as<Floats>(from); }
INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

INLINE Words load_halves(const void* from) {
#if defined(SIMD_AVX512)
  return Words(_mm512_cvtepu16_epi32(load_as<__m256i>(from)));
#elif defined(SIMD_AVX2)
  return Words(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
#else
  return __builtin_convertvector(load_as<Halves>(from), Words);
#endif
}

INLINE void store_halves(void* to, Words v) {
#if defined(SIMD_AVX512) && !defined(SIMD_EMULATED)  // GCC would use a slower shuffle
  const __m256i halves = _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(v));
#else
  const Halves halves = __builtin_convertvector(v, Halves);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

INLINE Words bfloat16_bits(Floats v) { return (Words(v) + 0x7fffu + (Words(v) >> 16 & 1u)) >> 16; }
INLINE Floats load(const BFloat16* from) { return Floats(load_halves(from) << 16); }
INLINE void store(BFloat16* to, Floats v) { store_halves(to, bfloat16_bits(v)); }

// Like store(), but it may flush subnormals to zero, as dot_bfloat16 does in any case.
INLINE void store_dot_operand(BFloat16* to, Floats v) {
#if defined(SIMD_AVX512) && defined(__AVX512BF16__) && !defined(SIMD_EMULATED)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __m256i(_mm512_cvtneps_pbh(v)));
#else
  store(to, v);
#endif
}
INLINE void store_dot_operand(float* to, Floats v) { store(to, v); }

INLINE Floats load(const Float16* from) {
#if defined(SIMD_AVX512)
  return _mm512_cvtph_ps(load_as<__m256i>(from));
#elif defined(SIMD_AVX2)
  return _mm256_cvtph_ps(load_as<__m128i>(from));
#elif defined(SIMD_NEON)
  return vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  Words bits = load_halves(from);
  Floats magnitude = Floats((bits & 0x7fffu) << 13) * 0x1p112f;  // moves the exponent's bias from 15 to 127
  return Floats(Words(magnitude) | (bits & 0x8000u) << 16);
#endif
}

// Saturates, so that no infinity enters a cache.
INLINE void store(Float16* to, Floats v) {
  v = clamp(v, -65504, 65504);
#if defined(SIMD_AVX512)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SIMD_AVX2)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  Words bits = Words(abs(v) * 0x1p-112f);
  store_halves(to, (bits + 0xfffu + (bits >> 13 & 1u)) >> 13 | (Words(v) >> 16 & 0x8000u));
#endif
}

INLINE Floats load(const int8_t* from) {
#if defined(SIMD_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#elif defined(SIMD_AVX512) && !defined(SIMD_EMULATED)
  return to_floats(Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(from))));
#else
  Ints values;
  UNROLL for (int i = 0; i < kLanes; ++i) values[i] = from[i];
  return to_floats(values);
#endif
}

// Every lane must be in [-32768, 32767].
INLINE void store(int16_t* to, Ints v) {
#if defined(SIMD_AVX2)
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  std::memcpy(to, &shorts, sizeof shorts);
#else
  store_halves(to, Words(v));
#endif
}

// Returns four lanes of a, then the same four lanes of b, and so on. Every lane must be in [-32768, 32767].
INLINE Shorts pack_to_shorts(Ints a, Ints b) {
#if defined(SIMD_AVX512) && !defined(SIMD_EMULATED)
  return Shorts(_mm512_packs_epi32(__m512i(a), __m512i(b)));
#elif defined(SIMD_AVX2)
  return Shorts(_mm256_packs_epi32(__m256i(a), __m256i(b)));
#else
  Shorts packed = {};
  for (int i = 0; i < 2 * kLanes; ++i) packed[i] = int16_t((i & 4 ? b : a)[i / 8 * 4 + i % 4]);
  return packed;
#endif
}

// Every lane must be in [-128, 127].
INLINE void store(int8_t* to, Ints v) {
#if defined(SIMD_AVX512)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(v)));
#elif defined(SIMD_AVX2)
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
#else
  UNROLL for (int i = 0; i < kLanes; ++i) to[i] = int8_t(v[i]);
#endif
}

// Multiplies Count vectors by `factor` and stores them rounded to int8. Returns the sum of the rounded vectors.
template <int Count>
INLINE Ints quantize_to_int8(int8_t* to, const Floats* x, float factor) {
  Ints codes[Count], total = {};
  UNROLL for (int i = 0; i < Count; ++i) {
    codes[i] = round_to_ints(x[i] * factor);
    total += codes[i];
  }
#if defined(SIMD_AVX2)
  UNROLL for (int i = 0; i < Count; i += 4) {
    auto shorts = [&](int j) { return _mm256_packs_epi32(__m256i(codes[j]), __m256i(codes[j + 1])); };
    Ints bytes = Ints(_mm256_packs_epi16(shorts(i), shorts(i + 2)));
    __m256i ordered = _mm256_permutevar8x32_epi32(__m256i(bytes), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    std::memcpy(to + i * kLanes, &ordered, sizeof ordered);
  }
#else
  UNROLL for (int i = 0; i < Count; ++i) store(to + i * kLanes, codes[i]);
#endif
  return total;
}

// A Float8 has the bits of a Float16 that is 256 times smaller, without the top exponent bit and the last seven bits.
INLINE Floats load(const Float8* from) {
#if defined(SIMD_AVX512)
  Halves bits = Halves(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
#elif defined(SIMD_AVX2)
  Halves bits = Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  Halves bits = {};
  UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = uint16_t(from[i].bits);
#endif
  bits = bits << 7 & 0xbfff;
  return load(reinterpret_cast<const Float16*>(&bits)) * 256;
}

// Saturates, like the store of a Float16.
INLINE void store(Float8* to, Floats v) {
  Floats magnitude = min(abs(v), splat(kMaxFloat8));
  Ints normal = Ints((Words(magnitude) + 0x7ffffu + (Words(magnitude) >> 20 & 1u)) >> 20) - ((127 - 7) << 3);
  Ints bits = magnitude < 0x1p-6f ? to_ints(round(magnitude * 0x1p9f)) : normal;
  store(&to->bits, bits | (Ints(v) >> 31 & -128));
}

// Masked load and store, for the end of a row. Only the first `count` lanes touch memory, and the others load as zero.
template <class T>
INLINE Floats load(const T* from, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return load(padded);
}

template <class T>
INLINE void store(T* to, Floats v, int count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  T padded[kLanes];
  store(padded, v);
  std::copy_n(padded, count, to);
}

// Dot products within each lane

// dot_bfloat16 adds to each lane the dot product of its two bfloat16 weights and its two bfloat16 inputs.
#if defined(SIMD_AVX512) && defined(__AVX512BF16__)
#define SIMD_DOT_BFLOAT16
INLINE Floats dot_bfloat16(Floats sum, Words w, Words x) { return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x)); }
#endif

// dot_int16 adds to each lane the dot product of its two int16 values in a and its two in b. Only x86 has an
// instruction for that, and elsewhere float is faster.
#if defined(SIMD_AVX512) || defined(SIMD_AVX2)
constexpr bool kFastInt16Dot = true;
#else
constexpr bool kFastInt16Dot = false;
#endif
INLINE Ints dot_int16(Ints sum, Words a, Words b) {
#if defined(SIMD_AVX512) && defined(__AVX512VNNI__) && !defined(SIMD_EMULATED)
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(SIMD_AVX512)
  return Ints(Words(sum) + Words(_mm512_madd_epi16(__m512i(a), __m512i(b))));
#elif defined(SIMD_AVX2) && defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
#elif defined(SIMD_AVX2)
  return Ints(Words(sum) + Words(_mm256_madd_epi16(__m256i(a), __m256i(b))));
#else
  return sum + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

// dot_bytes adds to each lane's accumulator the dot product of its four weight bytes and its four signed input bytes.
// widen_accumulator then converts the accumulator to an int32.
//
// x86 multiplies unsigned bytes by signed ones, so there a signed weight is stored with kWeightByteOffset added.
// A CPU without a byte dot product (VNNI, or Arm's SDOT) has kInt16Accumulators: a lane holds one 16-bit sum for the
// first two products and one for the last two. These wrap around, so only their final values need to fit. But the sum
// of two neighbouring products must always fit.
#if defined(SIMD_AVX512) && defined(__AVX512VNNI__)
constexpr int kWeightByteOffset = 128, kInt16Accumulators = false;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
INLINE Ints widen_accumulator(Ints sum) { return sum; }
#elif defined(SIMD_AVX512)
constexpr int kWeightByteOffset = 128, kInt16Accumulators = true;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(w), __m512i(x))));
}
INLINE Ints widen_accumulator(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }
#elif defined(SIMD_AVX2) && defined(__AVXVNNI__)
constexpr int kWeightByteOffset = 128, kInt16Accumulators = false;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}
INLINE Ints widen_accumulator(Ints sum) { return sum; }
#elif defined(SIMD_AVX2)
constexpr int kWeightByteOffset = 128, kInt16Accumulators = true;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
}
INLINE Ints widen_accumulator(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }
#elif defined(SIMD_NEON) && defined(__ARM_FEATURE_DOTPROD)
constexpr int kWeightByteOffset = 0, kInt16Accumulators = false;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) { return vdotq_s32(sum, int8x16_t(w), int8x16_t(x)); }
INLINE Ints widen_accumulator(Ints sum) { return sum; }
#else
constexpr int kWeightByteOffset = 0, kInt16Accumulators = true;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  using Wrapping = UnsignedShorts;
  auto low = [](Words v) { return Shorts(Wrapping(v) << 8) >> 8; };
  return Ints(Wrapping(sum) + Wrapping(low(w) * low(x)) + Wrapping((Shorts(w) >> 8) * (Shorts(x) >> 8)));
}
INLINE Ints widen_accumulator(Ints sum) { return (Ints(Words(sum) << 16) >> 16) + (sum >> 16); }
#endif

// Forces a value into a register here. Otherwise the compiler reorders unrolled sums and runs out of registers.
template <class V>
INLINE void pin_to_register([[maybe_unused]] V& sum) {
#if (defined(SIMD_AVX512) || defined(SIMD_AVX2)) && !defined(SIMD_EMULATED)
  asm volatile("" : "+v"(sum));
#elif defined(SIMD_NEON)
  asm volatile("" : "+w"(sum));
#endif
}

// Computes sum = fma(a, b, sum) in the sum's own register. When registers are scarce, GCC would move the sums around.
INLINE void fma_in_place(Floats& sum, Floats a, Floats b) {
#if (defined(SIMD_AVX512) || defined(SIMD_AVX2)) && !defined(SIMD_EMULATED)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  pin_to_register(sum = fma(a, b, sum));
#endif
}

// Makes the compiler load from `pointer` again. Use it where no register is free to keep the earlier load.
template <class T>
INLINE void force_reload(const T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

}  // namespace simd
