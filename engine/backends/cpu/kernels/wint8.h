// wint8 and wint6: symmetric 8-bit or 6-bit weights times 8-bit inputs. A weight is code * scale.
//
// Layout. A block has 64 columns, with one fp16 scale for each row of weights and one float scale for each token.
// Weights and inputs both go through the Hadamard transform before they are rounded. In each lane:
//
//   wint8  a word holds 4 columns, one in each byte
//   wint6  three words hold 16 columns: 12 in the low six bits of their bytes, and 4 spread over the top two bits
//
// Overflow. With kInt16Accumulators, 16 products are added in 16 bits. By the Cauchy-Schwarz inequality their sum is at
// most the product of the two sides' L2 norms, so the scales are chosen to limit those norms. After the Hadamard
// transform that costs half a bit on each side, and the kernel is 1.8 times as fast as one with 32-bit accumulators.
#pragma once

#include "formats.h"
#include "hadamard.h"

template <int Bits>
struct SymmetricFormat {
  static constexpr int kBlockColumns = 64;
  static constexpr int kTileTokens = 6;  // its 12 integer accumulators fit in AVX2's 16 registers
  // The integer accumulators are widened and restarted after each sub-block.
  static constexpr int kSubBlockColumns = kInt16Accumulators ? 32 : kBlockColumns;
  static constexpr int kSubBlocks = kBlockColumns / kSubBlockColumns;
  static constexpr float kMaxWeightCode = (1 << (Bits - 1)) - 1, kMaxInputCode = 127;
  static constexpr int kCodeOffset = Bits == 8 ? kWeightByteOffset : 1 << (Bits - 1);  // added to a code to store it
  // Limits on the L2 norm of 16 codes. Rounding the codes adds at most 2 to a norm, and rounding the scale at most 0.1.
  static constexpr float kMaxWeightNorm = 200, kMaxInputNorm = 160;
  static_assert((kMaxWeightNorm + 2.1f) * (kMaxInputNorm + 2.1f) < 32768);

  struct Weights {
    Words codes[kBlockColumns * Bits / 32][kPanels];
    Float16 scales[kPanels][kLanes];
  };
  struct Inputs {
    int8_t codes[kBlockColumns];
    uint32_t compensation[kSubBlocks];  // the initial accumulators, which cancel kCodeOffset
    float scale;
  };

  static Floats choose_scale(const Floats* columns) {
    Floats absmax = {};
    Floats squares[kSubBlocks][2] = {};  // for each of a lane's two 16-bit accumulators
    for (int k = 0; k < kBlockColumns; ++k) {
      absmax = max(abs(columns[k]), absmax);
      squares[k / kSubBlockColumns][k % 4 / 2] += columns[k] * columns[k];
    }
    Floats scale = absmax / kMaxWeightCode;
    for (int i = 0; kInt16Accumulators && i < 2 * kSubBlocks; ++i) {
      scale = max(sqrt(squares[i / 2][i % 2]) / kMaxWeightNorm, scale);
    }
    // A scale that is subnormal in fp16 is made to round up, because the nearest fp16 could be much smaller.
    return ((scale > 0) & (scale < 0x1p-14f)) ? scale + 0x1p-25f : scale;
  }

  // Returns a byte for each of the four columns from k on, in panel p. The bytes include kCodeOffset.
  static INLINE Words codes_of(const Weights& w, int k, int p) {
    if constexpr (Bits == 8) return w.codes[k / 4][p];
    auto word = [&](int i) { return w.codes[k / 16 * 3 + i][p]; };
    if (k % 16 < 12) return word(k % 16 / 4) & 0x3f3f3f3fu;
    return (word(0) >> 6 & 0x03030303u) | (word(1) >> 4 & 0x0c0c0c0cu) | (word(2) >> 2 & 0x30303030u);
  }

  // Stores what codes_of returns. It must be called in column order.
  static INLINE void store_codes(Weights& w, int k, int p, Words codes) {
    if constexpr (Bits == 8) {
      w.codes[k / 4][p] = codes;
    } else if (k % 16 < 12) {
      w.codes[k / 16 * 3 + k % 16 / 4][p] = codes;
    } else {
      for (int i = 0; i < 3; ++i) w.codes[k / 16 * 3 + i][p] |= codes << (6 - 2 * i) & 0xc0c0c0c0u;
    }
  }

  static void pack(Weights& block, int panel, Floats* columns) {
    hadamard_across<kBlockColumns>(columns);
    store(block.scales[panel], choose_scale(columns));
    Floats inverse_scale = reciprocal_or_zero(load(block.scales[panel]));
    for (int first = 0; first < kBlockColumns; first += 4) {
      Words word = {};
      UNROLL for (int k = 0; k < 4; ++k) {
        Ints code = round_to_ints(clamp(columns[first + k] * inverse_scale, -kMaxWeightCode, kMaxWeightCode));
        word |= (Words(code + kCodeOffset) & 0xffu) << 8 * k;
      }
      store_codes(block, first, panel, word);
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row) {
    for (int k = 0; k < kBlockColumns; ++k) {
      row[k] = int8_t((codes_of(block, k, panel)[lane] >> k % 4 * 8) - kCodeOffset);
    }
    inverse_hadamard<kBlockColumns>(row, load(block.scales[panel])[lane]);
  }

  // Here a lane is a column. Each lane gets the sum over all columns whose products go into the same accumulator.
  template <class V>
  static INLINE V sum_per_accumulator(V v) {
    v = butterfly_sum<kLanes / 2, 4>(v + shuffle_xor<1>(v));
    return kInt16Accumulators ? v : v + shuffle_xor<2>(v);
  }

  static INLINE void encode(Inputs& block, Floats* x) {
    constexpr int kVectors = kSubBlockColumns / kLanes;
    // x86 saturates the sum of two neighbouring products, and a stored weight can be 255. So the sum of two
    // neighbouring inputs must also fit in a code.
    constexpr bool kLimitPairs = kInt16Accumulators && kCodeOffset == 128;
    hadamard<kBlockColumns>(x);
    Floats lane_absmax = splat(1e-30f), max_squared_norm = {};
    UNROLL for (int sub = 0; sub < kSubBlocks; ++sub) {
      Floats squares = {};
      UNROLL for (int i = sub * kVectors; i < (sub + 1) * kVectors; ++i) {
        Floats magnitude = abs(x[i]);
        lane_absmax = max(kLimitPairs ? max(abs(x[i] + shuffle_xor<1>(x[i])), magnitude) : magnitude, lane_absmax);
        squares = fma(x[i], x[i], squares);
      }
      max_squared_norm = max(sum_per_accumulator(squares), max_squared_norm);
    }
    if constexpr (kInt16Accumulators) {
      lane_absmax = max(sqrt(max_squared_norm) * (kMaxInputCode / kMaxInputNorm), lane_absmax);
    }
    const float absmax = reduce_max(lane_absmax);
    const float factor = kMaxInputCode / absmax;
    block.scale = absmax * (1 / (kMaxInputCode * kBlockColumns));  // this also normalises the two Hadamard transforms
    UNROLL for (int sub = 0; sub < kSubBlocks; ++sub) {
      Ints code_sums = quantize_to_int8<kVectors>(block.codes + sub * kSubBlockColumns, x + sub * kVectors, factor);
      Words initial = Words(sum_per_accumulator(code_sums) * -kCodeOffset);
      block.compensation[sub] = kInt16Accumulators ? (initial[0] & 0xffffu) | initial[2] << 16 : initial[0];
    }
  }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    Ints block_dots[Tokens][kPanels] = {};
    UNROLL for (int sub = 0; sub < kSubBlocks; ++sub) {
      Ints dots[Tokens][kPanels];
      UNROLL for (int t = 0; t < Tokens; ++t) {
        dots[t][0] = dots[t][1] = kCodeOffset ? Ints(splat_word(x[t].compensation + sub)) : Ints{};
      }
      auto add_four_columns = [&](int k) __attribute__((always_inline)) {
        if (k % 16 < 2 * Bits) prefetcher.prefetch_for<sizeof w.codes[0]>();  // if these columns start a new word
        Words weights[] = {codes_of(w, k, 0), codes_of(w, k, 1)};
        if constexpr (Tokens > 1) {
          pin_to_register(weights[0]);
          pin_to_register(weights[1]);
        }
        UNROLL for (int t = 0; t < Tokens; ++t) {
          Words inputs = splat_word(x[t].codes + k);
          UNROLL for (int p = 0; p < kPanels; ++p) {
            pin_to_register(dots[t][p] = dot_bytes(dots[t][p], weights[p], inputs));
          }
        }
      };
      const int first = sub * kSubBlockColumns, end = (sub + 1) * kSubBlockColumns;
      if constexpr (kZen5 && Tokens == 1 && Bits == 8) {  // on Zen 5, a fully unrolled GEMV reads memory 10 % slower
        _Pragma("GCC unroll 2") for (int k = first; k < end; k += 4) add_four_columns(k);
      } else {
        UNROLL for (int k = first; k < end; k += 4) add_four_columns(k);
      }
      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int p = 0; p < kPanels; ++p) block_dots[t][p] += widen_accumulator(dots[t][p]);
      }
    }
    prefetcher.prefetch_for<sizeof w.scales>();
    Floats scales[] = {load(w.scales[0]), load(w.scales[1])};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        sums[t][p] = fma(to_floats(block_dots[t][p]), scales[p] * x[t].scale, sums[t][p]);
      }
    }
  }
};

using Wint8 = SymmetricFormat<8>;
using Wint6 = SymmetricFormat<6>;
