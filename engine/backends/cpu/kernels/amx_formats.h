// The AMX micro-kernels. Amx<Format> reads the same packed weights and encoded inputs as Format does.
//
// Instead of `accumulate`, it has `multiply`, which multiplies a whole strip by up to kTileTokens tokens and prefetches
// once for each block. The tile registers are used as follows:
//
//   0 to 3   sums      [16 tokens][16 rows of one panel]
//   4 and 5  inputs    [16 tokens][the columns of one block, or of one slice]
//   6 and 7  weights   the same columns of each panel
//
// AMX always reads 16 tokens. Whatever lies past the last token goes into sums that are never used.
#pragma once

#include "amx.h"
#include "matrix.h"

// Prefetches a range of memory over `num_calls` calls, taking cache lines from kStreams parts of the range in turn.
class RangePrefetcher {
 public:
  RangePrefetcher(uintptr_t start, size_t bytes, size_t num_calls)
      : start_(start),
        stream_bytes_((bytes / 64 + kStreams - 1) / kStreams * 64),
        lines_per_call_((bytes / 64 + num_calls - 1) / num_calls) {}

  INLINE void prefetch_next() {
    for (const size_t end = line_ + lines_per_call_; line_ < end; ++line_) {
      const uintptr_t address = start_ + line_ % kStreams * stream_bytes_ + line_ / kStreams * 64;
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  }

 private:
  static constexpr size_t kStreams = 8;  // on a Xeon with AMX, this is a third faster than one stream
  const uintptr_t start_;
  const size_t stream_bytes_, lines_per_call_;
  size_t line_ = 0;
};

template <class Format>
struct Amx;

template <class Format>
constexpr bool kIsAmx = false;

#if defined(SIMD_AMX)
template <class Format>
constexpr bool kIsAmx<Amx<Format>> = true;

template <class Format>
constexpr bool kHasAmxKernel = std::is_same_v<Format, BFloat16Format> || std::is_same_v<Format, Wint8> ||
                               std::is_same_v<Format, Wint6> || std::is_same_v<Format, Wint4>;

// bfloat16: the sums of two panels and up to 32 tokens stay in tile registers for the whole strip.
template <>
struct Amx<BFloat16Format> : BFloat16Format {
  static constexpr int kTileTokens = 2 * amx::kRows;
  // AMX rounds differently from AVX-512, so batch invariance requires it even for a single token.
  static constexpr int kMinTokens = 0;
  struct TileConfig : amx::TileConfig {
    TileConfig() : amx::TileConfig(sizeof(Inputs)) {}
  };

  static INLINE void multiply(const Weights* w, int num_blocks, const Inputs* x, int num_tokens,
                              Floats (*sums)[kPanels], RangePrefetcher& prefetcher) {
    const bool has_second_half = num_tokens > amx::kRows;
    amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    for (const Weights* end = w + num_blocks; w < end; ++w, x += num_tokens) {
      prefetcher.prefetch_next();
      amx::load<4>(x, sizeof *x);
      amx::load<6>(&w->pairs[0][0], sizeof w->pairs[0]);
      amx::dot_bfloat16<0, 4, 6>();
      amx::load<7>(&w->pairs[0][1], sizeof w->pairs[0]);
      amx::dot_bfloat16<1, 4, 7>();
      if (has_second_half) {
        amx::load<5>(x + amx::kRows, sizeof *x);
        amx::dot_bfloat16<2, 5, 6>();
        amx::dot_bfloat16<3, 5, 7>();
      }
    }
    amx::store<0>(&sums[0][0], sizeof *sums);
    amx::store<1>(&sums[0][1], sizeof *sums);
    if (has_second_half) {
      amx::store<2>(&sums[amx::kRows][0], sizeof *sums);
      amx::store<3>(&sums[amx::kRows][1], sizeof *sums);
    }
  }
};

// The quantised formats. Blocks are expanded to signed bytes. Each block has its own scales, so its integer dot
// products go through memory, to be scaled and summed with AVX-512.
template <class Format>
struct Amx : Format {
  using Weights = typename Format::Weights;
  using Inputs = typename Format::Inputs;
  static constexpr int kTileTokens = amx::kRows;
  // AVX-512 gives the same bits, and on a Xeon with AMX it is as fast for fewer tokens than this.
  static constexpr int kMinTokens = 2 * kTileTokens;
  struct TileConfig : amx::TileConfig {
    TileConfig() : amx::TileConfig(kSliceColumns) {}
  };
  struct Expanded {
    Words codes[kPanels][Format::kBlockColumns / 4];
    Floats scales[kPanels];
  };

  static INLINE void expand(const Weights& w, Expanded& expanded, int width) {
    using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
    Format::for_each_word(w, width, [&](size_t k, int p, Words bytes) {
      expanded.codes[p][k / 4] = Words(Bytes(bytes) - uint8_t(Format::kCodeOffset));
    });
    UNROLL for (int p = 0; p < kPanels; ++p) expanded.scales[p] = load(w.scales[p]);
  }

  // This is a software pipeline of three stages, in which even and odd blocks use different registers and buffers.
  // A step multiplies block + 2, stores the dot products of block + 1, and scales those of `block`.
  static INLINE void multiply(const Expanded* w, int num_blocks, const Inputs* x, int num_tokens,
                              Floats (*sums)[kPanels], RangePrefetcher& prefetcher) {
    constexpr std::integral_constant<int, 0> kZero;
    constexpr std::integral_constant<int, 1> kOne;
    Ints dots[2][kPanels][kTileTokens];
    Floats totals[kTileTokens][kPanels] = {};
    auto pipeline_step = [&](int block, auto parity) __attribute__((always_inline)) {
      constexpr int kThis = parity.value, kOther = 1 - kThis;
      const int block_to_multiply = block + 2;
      const bool block_exists = block >= 0 && block < num_blocks;
      if (block_to_multiply < num_blocks) {
        prefetcher.prefetch_next();
        multiply_block<2 * kThis>(w[block_to_multiply], x + block_to_multiply * num_tokens);
      }
      auto step_panel = [&](auto panel) __attribute__((always_inline)) {
        constexpr int p = panel.value;
        if (block_exists) {
          const Inputs* inputs = x + block * num_tokens;
          const Floats scales = w[block].scales[p];
          UNROLL for (int t = 0; t < kTileTokens; ++t) {
            totals[t][p] = fma(to_floats(dots[kThis][p][t]), scales * inputs[t].scale, totals[t][p]);
          }
        }
        amx::store<2 * kOther + p>(dots[kOther][p], sizeof(Ints));
      };
      step_panel(kZero);
      step_panel(kOne);
    };
    for (int block = -2; block < num_blocks; block += 2) {
      pipeline_step(block, kZero);
      pipeline_step(block + 1, kOne);
    }
    UNROLL for (int t = 0; t < kTileTokens; ++t) {
      sums[t][0] = totals[t][0];
      sums[t][1] = totals[t][1];
    }
  }

 private:
  // Computes one block's dot products in the tile registers Dots and Dots + 1.
  template <int Dots>
  static INLINE void multiply_block(const Expanded& w, const Inputs* x) {
    constexpr int kInputs = 4 + Dots / 2;
    amx::zero<Dots>(), amx::zero<Dots + 1>();
    for (int k = 0, width = x->width; k < width; k += kSliceColumns) {
      amx::load<kInputs>(x->codes + k, sizeof *x);
      amx::load<6>(w.codes[0] + k / 4, sizeof(Words));
      amx::dot_bytes<Dots, kInputs, 6>();
      amx::load<7>(w.codes[1] + k / 4, sizeof(Words));
      amx::dot_bytes<Dots + 1, kInputs, 7>();
    }
  }
};
#endif
