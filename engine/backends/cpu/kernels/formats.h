// How weights and inputs are laid out for multiplication.
//
// A matrix is cut into strips of two panels, each of kLanes rows: a lane is an output, inputs are broadcast, and
// nothing is summed across lanes. A strip is a run of Weights blocks, each kDepth columns deep. A gated matrix has
// gate rows in its first panels and up rows in its second. Every format gives:
//
//   pack        one panel of a block, from its columns
//   unpack      one row of a block
//   encode      kDepth values of one token, as an Inputs block
//   accumulate  adds a block's products with up to kTile tokens
//
// A format whose blocks take work to read also gives `Opened` and `open`: a larger block, on which `accumulate` gives
// the same bits.
//
// An output is summed in column order whatever the tile's size, so a token's result does not depend on its company.
#pragma once

#include "machine.h"

constexpr int kPanels = 2;
// How best to read memory differs among CPUs. Wide builds are tuned on Zen 4 and 5 and a Xeon, the others on Zen 3.
constexpr bool kWide = kLanes == 16;

// Asks for memory ahead of the reads, at a pace that the caller sets.
struct Prefetcher {
  static constexpr int kLocality = kWide ? 2 : 3;  // into L2, or L1

  uintptr_t address;
  uintptr_t pace;  // bytes to move on for each cache line that the kernel reads

  template <size_t Bytes>
  INLINE void keep_up() {
    UNROLL for (size_t line = 0; line < (Bytes + 63) / 64; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
      address += pace;
    }
  }
};

// Weights that widen to float, times float inputs.
template <class Element>
struct Widened {
  static constexpr int kDepth = 32, kTile = kRegisters == 32 ? 8 : 6;
  struct Weights {
    Element values[kDepth][kPanels][kLanes];
  };
  struct Inputs {
    float values[kDepth];
  };

  static void pack(Weights& block, int panel, Floats* columns) {
    for (int k = 0; k < kDepth; ++k) store(block.values[k][panel], columns[k]);
  }

  static void unpack(const Weights& block, int panel, int lane, float* row) {
    for (int k = 0; k < kDepth; ++k) row[k] = load(block.values[k][panel])[lane];
  }

  static INLINE void encode(Inputs& block, Floats* x) { std::memcpy(block.values, x, sizeof block); }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels], Prefetcher& ahead) {
    constexpr int kStep = std::max<int>(64 / sizeof w.values[0], 1);
    for (int first = 0; first < kDepth; first += kStep) {
      ahead.keep_up<kStep * sizeof w.values[0]>();
      UNROLL for (int k = first; k < first + kStep; ++k) {
        Floats weights[] = {load(w.values[k][0]), load(w.values[k][1])};
        UNROLL for (int t = 0; t < Tokens; ++t) {
          UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = fma(weights[p], splat(x[t].values[k]), sums[t][p]);
        }
      }
    }
  }
};

// bfloat16 weights, two neighbouring columns to a lane. Inputs are rounded to bfloat16 only where the CPU can
// then multiply twice as fast.
struct Paired {
#if defined(SIMD_DOT_BFLOAT16)
  using Input = BFloat16;
#else
  using Input = float;
#endif
  static constexpr int kDepth = 32, kTile = kRegisters == 32 ? 8 : 6;
  struct Weights {
    Words pairs[kDepth / 2][kPanels];
  };
  struct Inputs {
    Input values[kDepth];
  };

  static INLINE Floats column(Words pair, int which) { return Floats(which ? pair & 0xffff0000u : pair << 16); }

  static void pack(Weights& block, int panel, Floats* columns) {
    for (int k = 0; k < kDepth; k += 2) {
      block.pairs[k / 2][panel] = bfloat16_bits(columns[k]) | bfloat16_bits(columns[k + 1]) << 16;
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row) {
    for (int k = 0; k < kDepth; ++k) row[k] = column(block.pairs[k / 2][panel], k % 2)[lane];
  }

  static INLINE void encode(Inputs& block, Floats* x) {
    UNROLL for (int i = 0; i < kDepth / kLanes; ++i) store_input(block.values + i * kLanes, x[i]);
  }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels], Prefetcher& ahead) {
    const Words* pairs = w.pairs[0];
    _Pragma("GCC unroll 2") for (size_t k = 0; k < kDepth; k += 2, pairs += kPanels) {
      ahead.keep_up<sizeof w.pairs[0]>();
#if defined(SIMD_DOT_BFLOAT16)
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Words inputs = splat_word(x[t].values + k);
        UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = dot_bfloat16(sums[t][p], pairs[p], inputs);
      }
#else
      UNROLL for (int which = 0; which < 2; ++which) {
        if constexpr ((Tokens + 2) * kPanels >= kRegisters) reread(pairs);
        Floats weights[] = {column(pairs[0], which), column(pairs[1], which)};
        UNROLL for (int t = 0; t < Tokens; ++t) {
          Floats input = splat(x[t].values[k + which]);
          UNROLL for (int p = 0; p < kPanels; ++p) add_product(sums[t][p], weights[p], input);
        }
      }
#endif
    }
  }
};
