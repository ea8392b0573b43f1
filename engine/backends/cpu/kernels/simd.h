// The only file that knows an instruction set: AVX-512 and AMX, AVX2, or the compiler's vector extensions, with some NEON.
//
// Everything is built with -ffp-contract=off and fuses only through fma(), so that a value is rounded the same
// way in every kernel shape that computes it.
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
#include <sys/syscall.h>
#include <unistd.h>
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
constexpr const char* kName = "avx512";
#elif defined(SIMD_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
constexpr const char* kName = "avx2";
#else
constexpr int kLanes = 4, kRegisters = 16;
constexpr const char* kName = "portable";
#endif

// Zen 5 keeps far more reads in flight than Zen 4. It is told by an extension, since GCC 12 takes both for Zen 3.
#if defined(__AVX512VP2INTERSECT__)
constexpr bool kDeepQueues = true;
#else
constexpr bool kDeepQueues = false;
#endif

// Intel's server cores since Sapphire Rapids, told likewise. Their vectors multiply bfloat16 slower than float.
#if defined(SIMD_AMX)
constexpr bool kXeon = true;
#else
constexpr bool kXeon = false;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));  // one to a lane

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Whether the CPU that runs this build has the instructions that it was built for.
inline bool runs_here() {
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

INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Lanes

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
// As a float, because an integer's broadcast also takes up an arithmetic unit of AMD's CPUs.
INLINE Words splat_word(const void* from) { return Words(splat(load_as<float>(from))); }

template <size_t... Lane>
INLINE Ints lane_numbers(std::index_sequence<Lane...>) {
  return Ints{Lane...};
}
INLINE Ints lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>()); }

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class V, size_t... Lane>
INLINE V exchange(V v, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(v, Ints{(Lane ^ Distance)...});
#endif
}
template <int Distance, class V>
INLINE V exchange(V v) {
  return exchange<Distance>(v, std::make_index_sequence<kLanes>());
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

// Both give b where either is NaN.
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
INLINE Floats clamp(Floats v, float least, float most) { return min(max(v, splat(least)), splat(most)); }
INLINE Floats abs(Floats v) { return Floats(Words(v) & 0x7fffffffu); }
INLINE Floats round(Floats v) { return (v + 0x1.8p23f) - 0x1.8p23f; }  // to even, for |v| < 2^22
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Ints to_ints(Floats v) { return __builtin_convertvector(v, Ints); }
INLINE Floats inverse(Floats v) { return abs(v) > 1e-30f ? 1 / v : Floats{}; }  // or 0 where there is none

INLINE Ints nearest(Floats v) {
#if defined(SIMD_AVX2)
  return Ints(_mm256_cvtps_epi32(v));
#else
  return Ints(Words(v + 0x1.8p23f) - 0x4b400000u);
#endif
}

INLINE Floats sqrt(Floats v) {
  UNROLL for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Each lane gets the sum of the lanes that lie a multiple of Least away.
template <int Distance = kLanes / 2, int Least = 1, class V>
INLINE V sum_across(V v) {
  if constexpr (Distance < Least) return v;
  else return sum_across<Distance / 2, Least>(v + exchange<Distance>(v));
}
INLINE float sum_of(Floats v) { return sum_across(v)[0]; }

template <int Distance = kLanes / 2>
INLINE float max_of(Floats v) {
  if constexpr (Distance == 0) return v[0];
  else return max_of<Distance / 2>(max(v, exchange<Distance>(v)));
}

// Within four units in the last place. Exactly 0 below -80, so that no subnormal comes of it.
INLINE Floats exp(Floats x) {
  constexpr float kShift = 0x1.8p23f + 127;  // leaves a whole number, with an exponent's bias, in the last bits
  Floats bounded = clamp(x, -80, 88), shifted = fma(bounded, splat(1.44269504f), splat(kShift));
  Floats twos = shifted - kShift;
  Floats rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), bounded));  // ln 2 in two parts
  Floats series = splat(.008290272f);  // a minimax fit
  for (float term : {.04189816f, .16667639f, .49999148f, .9999997f, 1.f}) series = fma(series, rest, splat(term));
  return x < -80.f ? Floats{} : series * Floats(Words(shifted) << 23);
}

// Storage types. load() widens kLanes of them to float; store() rounds to the nearest.

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Float8 {  // e4m3fn
  int8_t bits;
};
constexpr float kMostFloat8 = 448;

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
  Halves halves = __builtin_convertvector(v, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

INLINE Words bfloat16_bits(Floats v) { return (Words(v) + 0x7fffu + (Words(v) >> 16 & 1u)) >> 16; }
INLINE Floats load(const BFloat16* from) { return Floats(load_halves(from) << 16); }
INLINE void store(BFloat16* to, Floats v) { store_halves(to, bfloat16_bits(v)); }

// The same for an input of dot_bfloat16, to which a subnormal is zero in any case.
INLINE void store_input(BFloat16* to, Floats v) {
#if defined(SIMD_AVX512) && defined(__AVX512BF16__) && !defined(SIMD_EMULATED)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __m256i(_mm512_cvtneps_pbh(v)));
#else
  store(to, v);
#endif
}
INLINE void store_input(float* to, Floats v) { store(to, v); }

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

// For lanes in [-128, 127].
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

// Rounds Count vectors, times `factor`, to bytes. Returns the lanes' totals.
template <int Count>
INLINE Ints store_levels(int8_t* to, const Floats* x, float factor) {
  Ints levels[Count], total = {};
  UNROLL for (int i = 0; i < Count; ++i) total += levels[i] = nearest(x[i] * factor);
#if defined(SIMD_AVX2)
  UNROLL for (int i = 0; i < Count; i += 4) {
    auto shorts = [&](int j) { return _mm256_packs_epi32(__m256i(levels[j]), __m256i(levels[j + 1])); };
    Ints bytes = Ints(_mm256_packs_epi16(shorts(i), shorts(i + 2)));
    __m256i ordered = _mm256_permutevar8x32_epi32(__m256i(bytes), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    std::memcpy(to + i * kLanes, &ordered, sizeof ordered);
  }
#else
  UNROLL for (int i = 0; i < Count; ++i) store(to + i * kLanes, levels[i]);
#endif
  return total;
}

// Its bits are those of a Float16 that is 256 times smaller, less the top one of the exponent and the last seven.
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

// Saturates too.
INLINE void store(Float8* to, Floats v) {
  Floats size = min(abs(v), splat(kMostFloat8));
  Ints normal = Ints((Words(size) + 0x7ffffu + (Words(size) >> 20 & 1u)) >> 20) - ((127 - 7) << 3);
  Ints bits = size < 0x1p-6f ? to_ints(round(size * 0x1p9f)) : normal;
  store(&to->bits, bits | (Ints(v) >> 31 & -128));
}

// The end of a row: only the first `count` lanes touch memory, and the others load as zero.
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

// sum + two bfloat16 weights . two bfloat16 inputs
#if defined(SIMD_AVX512) && defined(__AVX512BF16__)
#define SIMD_DOT_BFLOAT16
INLINE Floats dot_bfloat16(Floats sum, Words w, Words x) { return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x)); }

// Each lane's two values, cut short to bfloat16.
INLINE Words pair_up(Floats first, Floats second) {
#if defined(SIMD_EMULATED)
  return Words(first) >> 16 | (Words(second) & 0xffff0000u);
#else
  Ints bytes = lane_numbers() % 4 * 0x0404 + 0x0302;
  return Words(_mm512_mask_shuffle_epi8(__m512i(second), 0x3333333333333333, __m512i(first), __m512i(bytes)));
#endif
}
#endif

// dot_bytes: sum + four stored weights . four signed inputs, in each lane. widen() then makes a number of the sum.
//
// A stored weight is unsigned if kByteZero is 128, and signed if it is 0. A CPU with no instruction for this has
// kNarrowSums: a lane holds two 16-bit sums, of the first two products and of the last two. These wrap around, so
// they need to fit only at the end; but two products together must always fit.
#if defined(SIMD_AVX512) && defined(__AVX512VNNI__)
constexpr int kByteZero = 128, kNarrowSums = false;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
INLINE Ints widen(Ints sum) { return sum; }
#elif defined(SIMD_AVX512)
constexpr int kByteZero = 128, kNarrowSums = true;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(w), __m512i(x))));
}
INLINE Ints widen(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }
#elif defined(SIMD_AVX2) && defined(__AVXVNNI__)
constexpr int kByteZero = 128, kNarrowSums = false;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}
INLINE Ints widen(Ints sum) { return sum; }
#elif defined(SIMD_AVX2)
constexpr int kByteZero = 128, kNarrowSums = true;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  return Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(w), __m256i(x))));
}
INLINE Ints widen(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }
#elif defined(SIMD_NEON) && defined(__ARM_FEATURE_DOTPROD)
constexpr int kByteZero = 0, kNarrowSums = false;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) { return vdotq_s32(sum, int8x16_t(w), int8x16_t(x)); }
INLINE Ints widen(Ints sum) { return sum; }
#else
constexpr int kByteZero = 0, kNarrowSums = true;
INLINE Ints dot_bytes(Ints sum, Words w, Words x) {
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  using Wrapping = uint16_t __attribute__((vector_size(4 * kLanes)));
  auto low = [](Words v) { return Shorts(Wrapping(v) << 8) >> 8; };
  return Ints(Wrapping(sum) + Wrapping(low(w) * low(x)) + Wrapping((Shorts(w) >> 8) * (Shorts(x) >> 8)));
}
INLINE Ints widen(Ints sum) { return (Ints(Words(sum) << 16) >> 16) + (sum >> 16); }
#endif

// Makes the compiler finish a sum here. Left alone, it regroups unrolled sums and runs out of registers.
template <class V>
INLINE void settle([[maybe_unused]] V& sum) {
#if (defined(SIMD_AVX512) || defined(SIMD_AVX2)) && !defined(SIMD_EMULATED)
  asm volatile("" : "+v"(sum));
#elif defined(SIMD_NEON)
  asm volatile("" : "+w"(sum));
#endif
}

// sum = fma(a, b, sum), in the sum's own register. With few registers to spare, GCC would move the sums around.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(SIMD_AVX2) && !defined(SIMD_EMULATED)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  settle(sum = fma(a, b, sum));
#endif
}

// Makes the compiler load from `pointer` again, where no register is free to keep what it loaded before.
template <class T>
INLINE void reread(const T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// AMX: eight registers that each hold a matrix of up to 16 vectors. In assembly, because GCC 12's intrinsics do not
// tell the optimiser that they touch memory.
#if defined(SIMD_AMX) && !defined(SIMD_EMULATED)
namespace amx {

constexpr int kRows = 16;

// Linux lends the registers only to a process that asks, and can refuse.
inline bool granted() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool answer = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return answer;
}

// Shapes this thread's registers for as long as it lives: 0 to 3 for sums, 4 and 5 for inputs, 6 and 7 for weights.
struct Registers {
  explicit Registers(int input_bytes) {
    struct {
      uint8_t palette = 1, unused[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    UNROLL for (int i = 0; i < 8; ++i) {
      shapes.bytes[i] = uint16_t(i / 2 == 2 ? input_bytes : sizeof(Words));
      shapes.rows[i] = uint8_t(i / 2 == 3 ? input_bytes / 4 : kRows);
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~Registers() { asm volatile("tilerelease"); }
};

template <int To>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "n"(To));
}

template <int To>
INLINE void load(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "n"(To), "r"(from), "r"(stride) : "memory");
}

template <int From>
INLINE void store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "n"(From), "r"(to), "r"(stride) : "memory");
}

// Each row of Sums gains its row of X, times W. A lane of W holds two bfloat16, or four signed bytes.
template <int Sums, int X, int W>
INLINE void dot_bfloat16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(X), "n"(W));
}

template <int Sums, int X, int W>
INLINE void dot_bytes() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(X), "n"(W));
}

}  // namespace amx
#endif

}  // namespace simd
