// How a quantised checkpoint's codes are multiplied by a token's inputs. integer_gemm.cpp has the loops around this.
//
// Each 32 inputs of a token are rounded to integers with one scale. For each span of a strip, an output then gains
//
//   ((codes - middle code) . rounded inputs) * scale * input scale + offset * (the sum of the inputs)
//
// The dot product is an exact integer, so the result does not depend on how the codes are read. The codes are
// multiplied as they are stored, and the accumulator starts from a "compensation" that cancels the middle code.
#pragma once

#include "integer_matrix.h"

// `FullBytes` says whether a code can use all eight bits.
template <bool FullBytes, int SpanColumns>
struct IntegerArithmetic {
  static constexpr int kSpans = kCodeBlockColumns / SpanColumns;
  // Without VNNI, x86 saturates a sum of two products of full bytes. So both sides are widened to 16 bits.
  static constexpr bool kWidens = FullBytes && kInt16Accumulators && kWeightByteOffset != 0;
  static constexpr bool kShortSums = kInt16Accumulators && !kWidens;
  // An operand is a word with the codes that one instruction multiplies.
  static constexpr int kOperandColumns = kWidens ? 2 : 4;
  static constexpr int kOperands = kCodeBlockColumns / kOperandColumns;
  // A 16-bit accumulator holds a whole span, unless the codes are full bytes. See ArithmeticOf.
  static constexpr int kOperandsPerSum = FullBytes && kShortSums ? 1 : kOperands / kSpans;
  static constexpr float kMaxInputCode = kWidens ? 127 * 128 : 127;

  struct Inputs {
    std::conditional_t<kWidens, int16_t, int8_t> codes[kCodeBlockColumns];
    float scale;
    float sums[kSpans];
    uint32_t compensation[kSpans];
  };

  // A block whose operands and parameters have been decoded, for many tokens to read.
  struct Expanded {
    Words operands[kOperands][kPanels];
    SpanParams params[kSpans];
  };

  // A widened quad gives two operands: its columns 0 and 2, and its columns 1 and 3.
  template <class Block>
  static INLINE Words operand(const Block& block, int index, int panel, const uint8_t* levels) {
    const Words quad = block.quad(index * kOperandColumns / 4, panel, levels);
    if constexpr (kWidens) return index % 2 ? Words(UnsignedShorts(quad) >> 8) : quad & 0x00ff00ffu;
    return FullBytes && kWeightByteOffset == 0 ? quad ^ 0x80808080u : quad;  // this CPU multiplies signed bytes
  }

  static INLINE void encode(Inputs& block, const Floats* values, int middle_code) {
    constexpr int kSpanVectors = SpanColumns / kLanes;
    Floats lane_absmax = splat(1e-20f);
    UNROLL for (int i = 0; i < kCodeBlockColumns / kLanes; ++i) lane_absmax = max(abs(values[i]), lane_absmax);
    const float absmax = reduce_max(lane_absmax), factor = kMaxInputCode / absmax;
    block.scale = absmax * (1 / kMaxInputCode);
    const int code_offset = FullBytes ? kWeightByteOffset : middle_code;
    UNROLL for (int span = 0; span < kSpans; ++span) {
      Ints lane_sums = {};
      UNROLL for (int i = span * kSpanVectors; i < (span + 1) * kSpanVectors; ++i) {
        const Ints codes = round_to_ints(values[i] * factor);
        const Ints is_inner_column = (lane_indices() + 1) & 2;
        store(block.codes + i * kLanes, kWidens ? (is_inner_column != 0 ? shuffle_xor<3>(codes) : codes) : codes);
        lane_sums += codes;
      }
      // Lanes 0 and 2 get the sums of the columns that go into a lane's first and second 16-bit accumulator.
      const Ints halves = butterfly_sum<kLanes / 2, 4>(lane_sums + shuffle_xor<1>(lane_sums));
      const int sum = halves[0] + halves[2];
      block.sums[span] = float(sum) * block.scale;
      const Words initial = Words(halves) * -code_offset;
      block.compensation[span] = kShortSums ? (initial[0] & 0xffffu) | initial[2] << 16 : initial[0] + initial[2];
    }
  }

  // Adds one block's products to each token's sums.
  template <bool HasOffsets, int Tokens, class OperandAt, class ParamsAt>
  static INLINE void accumulate(const OperandAt& operand_at, const ParamsAt& params_at, const Inputs* x,
                                Floats (&sums)[Tokens][kPanels]) {
    constexpr int kSpanOperands = kOperands / kSpans;
    UNROLL for (int span = 0; span < kSpans; ++span) {
      Ints dots[Tokens][kPanels] = {};
      UNROLL for (int first = span * kSpanOperands; first < (span + 1) * kSpanOperands; first += kOperandsPerSum) {
        Ints partial[Tokens][kPanels];
        UNROLL for (int index = first; index < first + kOperandsPerSum; ++index) {
          Words codes[kPanels];
          UNROLL for (int p = 0; p < kPanels; ++p) {
            codes[p] = operand_at(index, p);
            if constexpr (Tokens > 1) pin_to_register(codes[p]);
          }
          UNROLL for (int t = 0; t < Tokens; ++t) {
            if (index == first) partial[t][0] = partial[t][1] = Ints(splat_word(x[t].compensation + span));
            const Words inputs = splat_word(x[t].codes + index * kOperandColumns);
            UNROLL for (int p = 0; p < kPanels; ++p) {
              Ints& sum = partial[t][p];
              pin_to_register(sum = kWidens ? dot_int16(sum, codes[p], inputs) : dot_bytes(sum, codes[p], inputs));
            }
          }
        }
        UNROLL for (int t = 0; t < Tokens; ++t) {
          UNROLL for (int p = 0; p < kPanels; ++p) {
            dots[t][p] += kShortSums ? widen_accumulator(partial[t][p]) : partial[t][p];
          }
        }
      }
      const SpanParams& params = params_at(span);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int p = 0; p < kPanels; ++p) {
          if constexpr (HasOffsets) sums[t][p] = fma(params.offset[p], splat(x[t].sums[span]), sums[t][p]);
          sums[t][p] = fma(to_floats(dots[t][p]), params.scale[p] * x[t].scale, sums[t][p]);
        }
      }
    }
  }
};

template <class Block>
struct ArithmeticOf {
  static constexpr bool kFullBytes = Block::kMiddleCode == 128;
  static_assert(kFullBytes || Block::kSpanColumns / 2 * Block::kMiddleCode * 127 < 32768,
                "a 16-bit accumulator must hold a whole span");
  using Type = IntegerArithmetic<kFullBytes, Block::kSpanColumns>;
};
