// FP8 weights: a checkpoint's float8 e4m3fn codes and its scales, times the same inputs that bfloat16 weights take.
//
// Layout. A block has 64 columns, and each of its rows has one float scale. In each lane, a word holds four columns.
// Its even bytes are the first two of them and its odd bytes the other two, so a shift and a mask select either pair.
//
// Arithmetic. Every code is exactly a bfloat16, but a code times its scale is not. So the kernel sums the products of
// a block's codes, and multiplies that sum by the scale.
//
// A code is converted by moving its exponent and its fraction to their places in a bfloat16. The exponent's bias is
// left as it is, which makes the result kCodeDivisor times too small. The inputs and the scales make up for that.
#pragma once

#include "formats.h"

struct Fp8Format {
  static constexpr int kBlockColumns = 64;
  // A block's sums and its operands must fit in registers. With AVX-512, 12 tokens are about 4 % faster than 8.
  static constexpr int kTileTokens = kRegisters == 32 ? 12 : 6;
  static constexpr int kMaxTokensWithoutExpanding = kTileTokens;
  static constexpr int kQuads = kBlockColumns / 4;  // a quad is the four columns of one word
  static constexpr float kCodeDivisor = 0x1p117f;
  // This factor keeps products from being subnormal, and overflows only for inputs that no model computes.
  static constexpr float kInputFactor = 0x1p64f, kScaleFactor = kCodeDivisor / kInputFactor;

  struct Weights {
    Words codes[kQuads][kPanels];
    Floats scales[kPanels];  // times kScaleFactor
  };
  struct Expanded {
    Words pairs[kQuads][2][kPanels];  // as in BFloat16Format
    Floats scales[kPanels];
  };
  struct Inputs {
    BFloat16Format::Input values[kBlockColumns];  // times kInputFactor
  };

  // Stores one panel of a strip. The source has `num_rows` rows left, and a scale for each block of each row.
  static void pack_panel(Weights* block, int panel, const uint8_t* codes, const float* scales, int num_rows,
                         int columns) {
    constexpr uint8_t kNanCode = 0x7f;
    const int num_blocks = divide_up(columns, kBlockColumns);
    for (int index = 0; index < num_blocks; ++index, ++block) {
      const int first = index * kBlockColumns;
      for (int lane = 0; lane < kLanes; ++lane) {
        uint8_t row[kBlockColumns] = {};
        float scale = 0;
        if (lane < num_rows) {
          std::copy_n(codes + size_t(lane) * columns + first, std::min(kBlockColumns, columns - first), row);
          scale = scales[size_t(lane) * num_blocks + index] * kScaleFactor;
        }
        for (int quad = 0; quad < kQuads; ++quad) {
          const uint8_t* four = row + 4 * quad;
          block->codes[quad][panel][lane] = four[0] | four[2] << 8 | four[1] << 16 | uint32_t(four[3]) << 24;
        }
        // The conversion takes a NaN for a number, so the scale has to pass it on to the row's outputs.
        uint8_t largest = 0;
        for (uint8_t code : row) largest = std::max<uint8_t>(largest, code & 0x7f);
        block->scales[panel][lane] = largest == kNanCode ? std::numeric_limits<float>::quiet_NaN() : scale;
      }
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row, int /*width*/) {
    for (int k = 0; k < kBlockColumns; ++k) {
      const Words pair = pair_of(block, k / 4, k % 4 / 2, panel);
      row[k] = BFloat16Format::column(pair, k % 2)[lane] * kInputFactor * block.scales[panel][lane];
    }
  }

  static INLINE void encode(Inputs& block, Floats* x, int /*width*/) {
    UNROLL for (int i = 0; i < kBlockColumns / kLanes; ++i) {
      store_dot_operand(block.values + i * kLanes, x[i] * kInputFactor);
    }
  }

  static INLINE void expand(const Weights& w, Expanded& expanded, int /*width*/) {
    for (int quad = 0; quad < kQuads; ++quad) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        const Words codes = w.codes[quad][p];
        UNROLL for (int i = 0; i < 2; ++i) expanded.pairs[quad][i][p] = to_bfloat16_pair(codes, i);
      }
    }
    UNROLL for (int p = 0; p < kPanels; ++p) expanded.scales[p] = w.scales[p];
  }

  template <int Tokens, class Block>
  static INLINE void accumulate(const Block& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    // Keep this call before the loop. After the loop, it halves the speed of a prefill with GCC 12 and AVX-512.
    prefetcher.prefetch_for<sizeof w.scales>();
    Floats dots[Tokens][kPanels] = {};
    _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads; ++quad) {
      prefetcher.prefetch_for<sizeof(Words[kPanels])>();
      UNROLL for (int i = 0; i < 2; ++i) {
        const Words pairs[] = {pair_of(w, quad, i, 0), pair_of(w, quad, i, 1)};
        BFloat16Format::add_two_columns</*Reload=*/false>(dots, pairs, x, 4 * quad + 2 * i);
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = fma(dots[t][p], w.scales[p], sums[t][p]);
    }
  }

 private:
  // Converts a word's even (0) or odd (1) bytes.
  static INLINE Words to_bfloat16_pair(Words codes, int index) {
    // Subnormal floats are slow, and a bfloat16 dot product takes them for zero. So a normal code's exponent is raised
    // by 3, which leaves room to normalise the subnormal codes 1 to 7. The table has what each must have added to it.
    static constexpr uint8_t kIncrements[16] = {0, 7, 14, 17, 20, 21, 22, 23, 3 << 3};
    const Words magnitudes = codes & 0x7f7f7f7fu;
    const Words normalized = magnitudes + look_up_bytes(kIncrements, min_bytes(magnitudes, Words{} + 0x08080808u));
    const Words signs = (index ? codes : codes << 8) & 0x80008000u;
    return signs | ((index ? normalized >> 4 : normalized << 4) & 0x0ff00ff0u);
  }

  // pair_of returns the first (0) or the second (1) two columns of a quad, in panel p.
  static INLINE Words pair_of(const Weights& w, int quad, int i, int p) {
    return to_bfloat16_pair(w.codes[quad][p], i);
  }
  static INLINE Words pair_of(const Expanded& w, int quad, int i, int p) { return w.pairs[quad][i][p]; }
};
