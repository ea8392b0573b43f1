// wint4 on a CPU that sums bytes in 16-bit accumulators: asymmetric 4-bit weights times 8-bit inputs. A weight is
// (code - zero point) * scale.
//
// Layout. A block has 32 columns, and each of its rows has one scale and one zero point. Weights and inputs both go
// through the Hadamard transform before they are rounded. In each lane:
//
//   codes   a word holds 8 columns, as nibbles.h describes
//   scales  one fp16, whose lowest five bits also encode the zero point as kMidCode + bits * kZeroPointStep
//
// A negative scale mirrors the codes, so only zero points above the middle need an encoding. The zero point removes a
// quarter of the squared error, and giving up five bits of the scale adds about 1 %.
#pragma once

#include "formats.h"
#include "hadamard.h"
#include "nibbles.h"

struct Wint4Acc16 {
  static constexpr int kBlockColumns = 32;
  static constexpr int kTileTokens = 6;  // its 12 integer accumulators fit in AVX2's 16 registers
  static constexpr int kMaxTokensWithoutExpanding = 4 * kTileTokens;  // an estimate
  static constexpr float kMaxCode = 15, kMidCode = kMaxCode / 2, kZeroPointStep = 1.f / 8;
  static constexpr int kZeroPointMask = 31;
  static constexpr float kMaxZeroPoint = kMidCode + kZeroPointMask * kZeroPointStep;

  struct Weights {
    Words codes[kBlockColumns / 8][kPanels];
    Float16 scales[kPanels][kLanes];
  };
  struct Inputs {
    int8_t codes[kBlockColumns];
    float scale;
    float negated_sum;  // of the codes; times the zero point, it corrects the dot product
  };
  struct QuantParams {
    Floats scale, zero_point;
  };

  // An expanded block has a byte for each code.
  struct Expanded {
    Words codes[kBlockColumns / 4][kPanels];
    QuantParams params[kPanels];
  };

  static INLINE QuantParams load_params(const Float16* scales) {
    return {load(scales),
            fma(to_floats(Ints(load_halves(scales)) & kZeroPointMask), splat(kZeroPointStep), splat(kMidCode))};
  }

  // Rounds the weights in four ways, with each end of their range slightly inside or outside the range of the codes.
  // It fits a scale and a zero point to each result by least squares, and returns the best fit that can be encoded.
  static QuantParams choose_params(const Floats* columns) {
    Floats low = {}, high = {}, weight_sum = {};
    for (int k = 0; k < kBlockColumns; ++k) {
      low = min(columns[k], low);
      high = max(columns[k], high);
      weight_sum += columns[k];
    }
    // Zero points are limited, so the range on one side of 0 is always at least this fraction of the other side.
    constexpr float kMinSideRatio = 1 - kMaxCode / kMaxZeroPoint;
    low = min(high * kMinSideRatio, low);
    high = max(low * kMinSideRatio, high);
    const Floats inverse_range = reciprocal_or_zero(high - low);
    QuantParams best = {(high - low) / kMaxCode, kMidCode - (high + low) * inverse_range * kMidCode};
    Floats best_explained = {};
    for (float clip_low : {-.1f, .4f}) {  // in codes; these candidates are estimates
      for (float clip_high : {-.1f, .4f}) {
        Floats factor = (kMaxCode + clip_low + clip_high) * inverse_range;
        Floats offset = -low * factor - clip_low;
        Floats code_sum = {}, code_squares = {}, products = {};
        for (int k = 0; k < kBlockColumns; ++k) {
          Floats code = round(clamp(fma(columns[k], factor, offset), 0, kMaxCode));
          code_sum += code;
          code_squares = fma(code, code, code_squares);
          products = fma(code, columns[k], products);
        }
        Floats mean_code = code_sum * (1.f / kBlockColumns);
        Floats covariance = products - mean_code * weight_sum;
        Floats scale = covariance * reciprocal_or_zero(code_squares - mean_code * code_sum);
        Floats explained = scale * covariance;  // the sum of squares that the fit explains
        Floats zero_point = mean_code - weight_sum * (1.f / kBlockColumns) * reciprocal_or_zero(scale);
        Ints is_better = (explained > best_explained) & (abs(zero_point - kMidCode) <= kMaxZeroPoint - kMidCode);
        best = {is_better ? scale : best.scale, is_better ? zero_point : best.zero_point};
        best_explained = is_better ? explained : best_explained;
      }
    }
    return best;
  }

  // Stores the fp16 nearest to the scale whose low bits encode the zero point. It is negated to mirror the codes.
  static void store_params(Float16* to, QuantParams params) {
    Ints zero_point_bits = round_to_ints(clamp(abs(params.zero_point - kMidCode) / kZeroPointStep, 0, kZeroPointMask));
    store(to, min(params.scale, splat(60000)));  // leaves room to round up without reaching infinity
    Ints rounded = Ints(load_halves(to)) - zero_point_bits + (kZeroPointMask + 1) / 2;
    Ints scale_bits = rounded > 0 ? rounded & ~kZeroPointMask : 0;
    Ints sign_bit = (params.zero_point < kMidCode) & 0x8000;
    store_halves(to, Words(scale_bits | zero_point_bits | sign_bit));
  }

  static void pack(Weights& block, int panel, Floats* columns, int /*width*/) {
    hadamard_across<kBlockColumns>(columns);
    store_params(block.scales[panel], choose_params(columns));
    const QuantParams params = load_params(block.scales[panel]);
    const Floats inverse_scale = reciprocal_or_zero(params.scale);
    for (int first = 0; first < kBlockColumns; first += 8) {
      Words word = {};
      UNROLL for (int k = 0; k < 8; ++k) {
        Ints code = round_to_ints(clamp(fma(columns[first + k], inverse_scale, params.zero_point), 0, kMaxCode));
        word |= Words(code) << nibble_offset(k);
      }
      block.codes[first / 8][panel] = word;
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row, int /*width*/) {
    const QuantParams params = load_params(block.scales[panel]);
    for (int k = 0; k < kBlockColumns; ++k) {
      row[k] = float(block.codes[k / 8][panel][lane] >> nibble_offset(k) & 15) - params.zero_point[lane];
    }
    inverse_hadamard<kBlockColumns>(row, params.scale[lane]);
  }

  static INLINE void encode(Inputs& block, Floats* x, int /*width*/) {
    hadamard<kBlockColumns>(x);
    Floats lane_absmax = splat(1e-20f);  // this minimum keeps products of scales from being subnormal
    UNROLL for (int i = 0; i < kBlockColumns / kLanes; ++i) lane_absmax = max(abs(x[i]), lane_absmax);
    const float absmax = reduce_max(lane_absmax);
    block.scale = absmax * (1.f / (127 * kBlockColumns));  // this also normalises the two Hadamard transforms
    const int code_sum = butterfly_sum(quantize_to_int8<kBlockColumns / kLanes>(block.codes, x, 127 / absmax))[0];
    block.negated_sum = float(-code_sum);
  }

  // codes_of returns a byte for each of the four columns from k on, in panel p.
  static INLINE Words codes_of(const Weights& w, int k, int p) { return four_nibbles(w.codes[k / 8][p], k); }
  static INLINE Words codes_of(const Expanded& w, int k, int p) { return w.codes[k / 4][p]; }
  static INLINE QuantParams params_of(const Weights& w, int p) { return load_params(w.scales[p]); }
  static INLINE QuantParams params_of(const Expanded& w, int p) { return w.params[p]; }

  static INLINE void expand(const Weights& w, Expanded& expanded, int /*width*/) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      UNROLL for (int k = 0; k < kBlockColumns; k += 4) expanded.codes[k / 4][p] = codes_of(w, k, p);
      expanded.params[p] = params_of(w, p);
    }
  }

  template <int Tokens, class Block>
  static INLINE void accumulate(const Block& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    static_assert(kBlockColumns / 2 * kMaxCode * 127 < 32768, "a 16-bit accumulator must hold a whole block");
    Ints dots[Tokens][kPanels] = {};
    UNROLL for (int k = 0; k < kBlockColumns; k += 4) {
      if (k % 8 == 0) prefetcher.prefetch_for<sizeof w.codes[0]>();
      Words weights[] = {codes_of(w, k, 0), codes_of(w, k, 1)};
      add_four_columns(dots, weights, x, k);
    }
    prefetcher.prefetch_for<sizeof Weights::scales>();
    const QuantParams params[] = {params_of(w, 0), params_of(w, 1)};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        const Floats dot = fma(params[p].zero_point, splat(x[t].negated_sum), to_floats(widen_accumulator(dots[t][p])));
        sums[t][p] = fma(dot, params[p].scale * x[t].scale, sums[t][p]);
      }
    }
  }
};
