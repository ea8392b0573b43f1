// wint8 and wint6 on a CPU that sums bytes in 16-bit accumulators: symmetric 8-bit or 6-bit weights times 8-bit inputs.
// A weight is code * scale.
//
// Layout. A block has 64 columns, with one fp16 scale for each row of weights and one float scale for each token.
// Weights and inputs both go through the Hadamard transform before they are rounded.
//
// Overflow. 16 products are added in 16 bits. By the Cauchy-Schwarz inequality their sum is at most the product of the
// two sides' L2 norms, so the scales are chosen to limit those norms. After the Hadamard transform that costs half a
// bit on each side, and the kernel is 1.8 times as fast as one that widens each product to 32 bits.
#pragma once

#include "hadamard.h"
#include "symmetric_codes.h"

template <int Bits>
struct SymmetricAcc16 {
  using Codes = SymmetricCodes<Bits>;
  static constexpr int kBlockColumns = 64;
  static constexpr int kTileTokens = 6;  // its 12 integer accumulators fit in AVX2's 16 registers
  // The integer accumulators are widened and restarted after each sub-block.
  static constexpr int kSubBlockColumns = 32, kSubBlocks = kBlockColumns / kSubBlockColumns;
  static constexpr float kMaxInputCode = 127;
  static constexpr int kCodeOffset = Codes::kOffset;
  // Limits on the L2 norm of 16 codes. Rounding the codes adds at most 2 to a norm, and rounding the scale at most 0.1.
  static constexpr float kMaxWeightNorm = 200, kMaxInputNorm = 160;
  static_assert((kMaxWeightNorm + 2.1f) * (kMaxInputNorm + 2.1f) < 32768);

  struct Weights {
    Codes codes[kBlockColumns / Codes::kColumns];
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
    Floats scale = absmax / Codes::kMaxCode;
    for (int i = 0; i < 2 * kSubBlocks; ++i) scale = max(sqrt(squares[i / 2][i % 2]) / kMaxWeightNorm, scale);
    return scale;
  }

  static void pack(Weights& block, int panel, Floats* columns, int /*width*/) {
    hadamard_across<kBlockColumns>(columns);
    const Floats inverse_scale = store_scales(block.scales[panel], choose_scale(columns));
    for (int k = 0; k < kBlockColumns; k += Codes::kColumns) {
      block.codes[k / Codes::kColumns].pack(panel, columns + k, inverse_scale);
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row, int /*width*/) {
    for (int k = 0; k < kBlockColumns; ++k) {
      row[k] = block.codes[k / Codes::kColumns].code(k % Codes::kColumns, panel, lane);
    }
    inverse_hadamard<kBlockColumns>(row, load(block.scales[panel])[lane]);
  }

  // Here a lane is a column. Each lane gets the sum over all columns whose products go into the same accumulator.
  template <class V>
  static INLINE V sum_per_accumulator(V v) {
    return butterfly_sum<kLanes / 2, 4>(v + shuffle_xor<1>(v));
  }

  static INLINE void encode(Inputs& block, Floats* x, int /*width*/) {
    constexpr int kVectors = kSubBlockColumns / kLanes;
    // x86 saturates the sum of two neighbouring products, and a stored weight can be 255. So the sum of two
    // neighbouring inputs must also fit in a code.
    constexpr bool kLimitPairs = kCodeOffset == 128;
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
    lane_absmax = max(sqrt(max_squared_norm) * (kMaxInputCode / kMaxInputNorm), lane_absmax);
    const float absmax = reduce_max(lane_absmax);
    const float factor = kMaxInputCode / absmax;
    block.scale = absmax * (1 / (kMaxInputCode * kBlockColumns));  // this also normalises the two Hadamard transforms
    UNROLL for (int sub = 0; sub < kSubBlocks; ++sub) {
      Ints code_sums = quantize_to_int8<kVectors>(block.codes + sub * kSubBlockColumns, x + sub * kVectors, factor);
      Words initial = Words(sum_per_accumulator(code_sums) * -kCodeOffset);
      block.compensation[sub] = (initial[0] & 0xffffu) | initial[2] << 16;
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
      UNROLL for (int k = sub * kSubBlockColumns; k < (sub + 1) * kSubBlockColumns; k += 4) {
        const Codes& codes = w.codes[k / Codes::kColumns];
        if (k % 16 < 2 * Bits) prefetcher.prefetch_for<sizeof codes.words[0]>();  // if these columns start a new word
        Words weights[] = {codes.bytes(k % Codes::kColumns, 0), codes.bytes(k % Codes::kColumns, 1)};
        add_four_columns(dots, weights, x, k);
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
