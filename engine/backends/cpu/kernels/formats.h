// The packed layout of a weight matrix, the interface of a format, and the float formats.
//
// A matrix is divided into strips of two panels, each of kLanes rows. A strip is stored as consecutive Weights blocks,
// each of kBlockColumns columns:
//
//                     block 0   block 1   ...
//   strip 0  panel 0  [       ] [       ]       kLanes rows; in a gated matrix, rows of the gate projection
//            panel 1  [       ] [       ]       kLanes rows; in a gated matrix, the same rows of the up projection
//   strip 1  ...
//
// A SIMD lane is an output row and inputs are broadcast, so nothing is summed across lanes. An output is summed in
// column order whatever the size of the tile, which makes a token's result independent of the rest of the batch.
//
// A format is a struct with the types Weights and Inputs, the constants kBlockColumns and kTileTokens, and:
//
//   pack        stores one panel of a block, given a vector for each column (FP8 copies stored codes instead)
//   unpack      reads back one row of a block
//   encode      converts kBlockColumns values of one token to an Inputs block
//   accumulate  adds the products of a block and up to kTileTokens tokens to their sums
//
// A format that is costly to decode also has `Expanded`, `expand` and kMaxTokensWithoutExpanding. An expanded block is
// larger but cheaper to read, and `accumulate` gives the same bits for it.
//
// If a format has kSliceBytes, a strip's last block ends after the last slice of kSliceColumns columns that it needs.
// The functions' `width` is a block's number of columns, including padding. Other formats can ignore it.
#pragma once

#include "context.h"

constexpr int kPanels = 2;

// Returns the outputs of one strip. A gate row and its up row count as one.
inline int rows_per_strip(const PackedMatrix& matrix) { return matrix.gated ? kLanes : kPanels * kLanes; }

// The best way to read memory differs among CPUs. AVX-512 builds were tuned on Zen 4, Zen 5 and Xeons, and the
// others on Zen 3.
constexpr bool kAvx512 = kLanes == 16, kXeonWithoutAmx = kXeon && !kHasAmx;

// The most tokens that a float format multiplies at once. Their sums and the operands must all fit in registers.
// A Xeon gains from the fewer loads for each product that a larger tile has.
constexpr int kFloatTileTokens = kXeon ? 12 : kRegisters == 32 ? 8 : 6;

// Issues prefetches from inside a micro-kernel, in proportion to the weights that the kernel reads.
struct Prefetcher {
  // These choose the cache that a prefetch fills. Weights that are read once, straight away, are best put into L1 on
  // Zen 3 and Ice Lake. The next strip is read later by several tiles, and on Ice Lake L1 is up to 5 % slower for it.
  static constexpr int kIntoL1 = 3, kIntoL2 = 2;
  static constexpr int kStreamLocality = !kAvx512 || kXeonWithoutAmx ? kIntoL1 : kIntoL2;
  static constexpr int kNextStripLocality = kAvx512 ? kIntoL2 : kIntoL1;

  uintptr_t address;
  // The bytes by which `address` advances for each cache line that the kernel reads. That is a whole line if the
  // weights are read once, and an equal share of a line for each tile that reads them.
  uintptr_t step;

  // The kernel calls this each time that it reads `Bytes` of weights. A step of half a line or less means that several
  // tiles share the prefetching of the next strip. Then one instruction can cover all of this call's steps, or two of
  // them, since they span at most a cache line. Otherwise each step gets an instruction.
  template <size_t Bytes>
  INLINE void prefetch_for() {
    constexpr size_t kLines = (Bytes + 63) / 64;
    if (kLines > 1 && step <= 64 / kLines) prefetch<1, kNextStripLocality>(kLines * step);
    else if (kLines > 2 && kLines % 2 == 0 && step <= 32) prefetch<kLines / 2, kNextStripLocality>(2 * step);
    else prefetch<kLines, kStreamLocality>(step);
  }

  template <int Count, int Locality>
  INLINE void prefetch(size_t stride) {
    UNROLL for (int i = 0; i < Count; ++i, address += stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);
    }
  }
};

// Adds to each token's accumulators the products of four columns of byte weights and the token's codes from k on.
template <int Tokens, class Inputs>
INLINE void add_four_columns(Ints (&dots)[Tokens][kPanels], Words (&weights)[kPanels], const Inputs* x, size_t k) {
  if constexpr (Tokens > 1) {
    pin_to_register(weights[0]);
    pin_to_register(weights[1]);
  }
  UNROLL for (int t = 0; t < Tokens; ++t) {
    const Words inputs = splat_word(x[t].codes + k);
    UNROLL for (int p = 0; p < kPanels; ++p) pin_to_register(dots[t][p] = dot_bytes(dots[t][p], weights[p], inputs));
  }
}

// float32 or float16 weights, which are converted to float as they are loaded, times float inputs.
template <class Element>
struct FloatFormat {
  static constexpr int kBlockColumns = 32, kTileTokens = kFloatTileTokens;
  struct Weights {
    Element values[kBlockColumns][kPanels][kLanes];
  };
  struct Inputs {
    float values[kBlockColumns];
  };

  static void pack(Weights& block, int panel, Floats* columns, int /*width*/) {
    for (int k = 0; k < kBlockColumns; ++k) store(block.values[k][panel], columns[k]);
  }

  static void unpack(const Weights& block, int panel, int lane, float* row, int /*width*/) {
    for (int k = 0; k < kBlockColumns; ++k) row[k] = load(block.values[k][panel])[lane];
  }

  static INLINE void encode(Inputs& block, Floats* x, int /*width*/) { std::memcpy(block.values, x, sizeof block); }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    constexpr int kColumnsPerStep = (kAvx512 ? 256 : 64) / sizeof w.values[0];
    for (int first = 0; first < kBlockColumns; first += kColumnsPerStep) {
      prefetcher.prefetch_for<kColumnsPerStep * sizeof w.values[0]>();
      UNROLL for (int k = first; k < first + kColumnsPerStep; ++k) {
        Floats weights[] = {load(w.values[k][0]), load(w.values[k][1])};
        UNROLL for (int t = 0; t < Tokens; ++t) {
          UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = fma(weights[p], splat(x[t].values[k]), sums[t][p]);
        }
      }
    }
  }
};

// bfloat16 weights, with two neighbouring columns in each lane. Inputs are rounded to bfloat16 only if the CPU has a
// bfloat16 dot product, which is twice as fast as float.
struct BFloat16Format {
#if defined(SIMD_DOT_BFLOAT16)
  using Input = BFloat16;
#else
  using Input = float;
#endif
  static constexpr int kBlockColumns = 32, kTileTokens = kFloatTileTokens;
  struct Weights {
    Words pairs[kBlockColumns / 2][kPanels];
  };
  struct Inputs {
    Input values[kBlockColumns];
  };

  // Converts the low (0) or high (1) half of each lane to float.
  static INLINE Floats column(Words pair, int half) { return Floats(half ? pair & 0xffff0000u : pair << 16); }

  static void pack(Weights& block, int panel, Floats* columns, int /*width*/) {
    for (int k = 0; k < kBlockColumns; k += 2) {
      block.pairs[k / 2][panel] = bfloat16_bits(columns[k]) | bfloat16_bits(columns[k + 1]) << 16;
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row, int /*width*/) {
    for (int k = 0; k < kBlockColumns; ++k) row[k] = column(block.pairs[k / 2][panel], k % 2)[lane];
  }

  static INLINE void encode(Inputs& block, Floats* x, int /*width*/) {
    UNROLL for (int i = 0; i < kBlockColumns / kLanes; ++i) store_dot_operand(block.values + i * kLanes, x[i]);
  }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    const Words* pairs = w.pairs[0];
    _Pragma("GCC unroll 2") for (size_t k = 0; k < kBlockColumns; k += 2, pairs += kPanels) {
      prefetcher.prefetch_for<sizeof w.pairs[0]>();
      constexpr bool kRegistersAreScarce = (Tokens + 2) * kPanels >= kRegisters;
      add_two_columns<kRegistersAreScarce>(sums, pairs, x, k);
    }
  }

  // Adds to each token's sums the products of two columns and the token's inputs k and k + 1. `pairs` has those columns
  // for each panel. With Reload, it is read from memory for each column, which frees two registers.
  template <bool Reload, int Tokens, class TokenInputs>
  static INLINE void add_two_columns(Floats (&sums)[Tokens][kPanels], const Words* pairs, const TokenInputs* x,
                                     size_t k) {
#if defined(SIMD_DOT_BFLOAT16)
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const Words inputs = splat_word(x[t].values + k);
      UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = dot_bfloat16(sums[t][p], pairs[p], inputs);
    }
#else
    UNROLL for (int half = 0; half < 2; ++half) {
      if constexpr (Reload) force_reload(pairs);
      const Floats weights[] = {column(pairs[0], half), column(pairs[1], half)};
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Floats input = splat(x[t].values[k + half]);
        UNROLL for (int p = 0; p < kPanels; ++p) fma_in_place(sums[t][p], weights[p], input);
      }
    }
#endif
  }
};
