// The formats' products on AMX, over the same packed weights and encoded inputs.
//
// In place of `accumulate`, a tiled format gives `multiply`: a whole strip times up to kTile tokens, with one
// fetch for each block. AMX reads 16 tokens' inputs at a time; those past the last go into sums that nobody uses.
#pragma once

#include "matrix.h"

// Asks for a range of memory over so many calls, from several places in turn: that is a third faster than from one.
class Fetcher {
 public:
  Fetcher(uintptr_t start, size_t bytes, size_t calls)
      : start_(start), gap_((bytes / 64 + kPlaces - 1) / kPlaces * 64), lines_((bytes / 64 + calls - 1) / calls) {}

  INLINE void fetch() {
    for (const size_t end = line_ + lines_; line_ < end; ++line_) {
      __builtin_prefetch(reinterpret_cast<const void*>(start_ + line_ % kPlaces * gap_ + line_ / kPlaces * 64), 0, 2);
    }
  }

 private:
  static constexpr size_t kPlaces = 8;
  const uintptr_t start_;
  const size_t gap_, lines_;
  size_t line_ = 0;
};

template <class Format>
struct Tiled;

template <class Format>
constexpr bool kTiled = false;

#if defined(SIMD_AMX)
template <class Format>
constexpr bool kTiled<Tiled<Format>> = true;

template <class Format>
constexpr bool kHasTiled = std::is_same_v<Format, Paired> || std::is_same_v<Format, Wint8> ||
                           std::is_same_v<Format, Wint6> || std::is_same_v<Format, Wint4>;

template <>
struct Tiled<Paired> : Paired {
  static constexpr int kTile = 2 * amx::kRows;
  static constexpr int kFewestTokens = 0;  // AMX rounds unlike the vectors, so a token alone has to take it too
  struct Registers : amx::Registers {
    Registers() : amx::Registers(sizeof(Inputs)) {}
  };

  static INLINE void multiply(const Weights* w, int blocks, const Inputs* x, int tokens, Floats (*sums)[kPanels],
                              Fetcher& ahead) {
    const bool both = tokens > amx::kRows;
    amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    for (const Weights* end = w + blocks; w < end; ++w, x += tokens) {
      ahead.fetch();
      amx::load<4>(x, sizeof *x);
      amx::load<6>(&w->pairs[0][0], sizeof w->pairs[0]), amx::dot_bfloat16<0, 4, 6>();
      amx::load<7>(&w->pairs[0][1], sizeof w->pairs[0]), amx::dot_bfloat16<1, 4, 7>();
      if (both) amx::load<5>(x + amx::kRows, sizeof *x), amx::dot_bfloat16<2, 5, 6>(), amx::dot_bfloat16<3, 5, 7>();
    }
    amx::store<0>(&sums[0][0], sizeof *sums), amx::store<1>(&sums[0][1], sizeof *sums);
    if (both) amx::store<2>(&sums[amx::kRows][0], sizeof *sums), amx::store<3>(&sums[amx::kRows][1], sizeof *sums);
  }
};

// A quantised format. Its blocks are opened to signed bytes, and each block's whole sums are scaled in vectors.
template <class Format>
struct Tiled {
  using Weights = typename Format::Weights;
  using Inputs = typename Format::Inputs;
  static constexpr int kDepth = Format::kDepth, kTile = amx::kRows;
  static constexpr int kFewestTokens = 2 * kTile;  // the vectors give the same bits, and are as fast for fewer
  struct Registers : amx::Registers {
    Registers() : amx::Registers(kDepth) {}
  };
  struct Opened {
    Words levels[kPanels][kDepth / 4];
    Floats scales[kPanels];
  };

  static INLINE void encode(Inputs& block, Floats* x) { Format::encode(block, x); }

  static INLINE void open(const Weights& w, Opened& opened) {
    using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
    auto copy = [&](const auto& from, uint8_t zero, auto scales) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        UNROLL for (int k = 0; k < kDepth; k += 4) {
          opened.levels[p][k / 4] = Words(Bytes(Format::levels_of(from, k, p)) - zero);
        }
        opened.scales[p] = scales(p);
      }
    };
    if constexpr (std::is_same_v<Format, Wint4>) {
      Wint4::Shifted shifted;
      Wint4::open(w, shifted);
      copy(shifted, kByteZero, [&](int p) { return shifted.scales[p]; });
    } else {
      copy(w, Format::kZero, [&](int p) { return load(w.scales[p]); });
    }
  }

  static INLINE void multiply(const Opened* w, int blocks, const Inputs* x, int tokens, Floats (*sums)[kPanels],
                              Fetcher& ahead) {
    constexpr std::integral_constant<int, 0> kZero;
    constexpr std::integral_constant<int, 1> kOne;
    Ints dots[2][kPanels][kTile];
    Floats totals[kTile][kPanels] = {};
    // One block's sums are scaled while the next one's are stored, and the one after that is multiplied.
    auto step = [&](int block, auto side) __attribute__((always_inline)) {
      constexpr int kThis = side.value, kOther = 1 - kThis;
      const int next = block + 2;
      const bool real = block >= 0 && block < blocks;
      if (real) ahead.fetch();
      if (next < blocks) amx::load<4 + kThis>(x[next * tokens].levels, sizeof *x);
      auto panel = [&](auto which) __attribute__((always_inline)) {
        constexpr int p = which.value;
        if (next < blocks) {
          amx::load<6 + p>(w[next].levels[p], sizeof(Words));
          amx::zero<2 * kThis + p>(), amx::dot_bytes<2 * kThis + p, 4 + kThis, 6 + p>();
        }
        if (real) {
          const Inputs* inputs = x + block * tokens;
          const Floats scales = w[block].scales[p];
          UNROLL for (int t = 0; t < kTile; ++t) {
            totals[t][p] = fma(to_floats(dots[kThis][p][t]), scales * inputs[t].scale, totals[t][p]);
          }
        }
        amx::store<2 * kOther + p>(dots[kOther][p], sizeof(Ints));
      };
      panel(kZero), panel(kOne);
    };
    for (int block = -2; block < blocks; block += 2) step(block, kZero), step(block + 1, kOne);
    UNROLL for (int t = 0; t < kTile; ++t) sums[t][0] = totals[t][0], sums[t][1] = totals[t][1];
  }
};
#endif
