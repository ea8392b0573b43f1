// wint4: sixteen levels times bytes. A weight is (level - zero) x scale, with one zero and scale for each 32 columns.
//
// Both lie in one fp16, whose last five bits also name the zero. The scale's sign mirrors the levels, so the zeros
// need only lie above the middle. A zero takes a quarter off the squared error; five bits of the scale add a hundredth.
#pragma once

#include "formats.h"
#include "hadamard.h"

struct Wint4 {
  static constexpr int kDepth = 32, kTile = 6;
  static constexpr float kTop = 15, kMiddle = kTop / 2, kZeroStep = 1.f / 8;
  static constexpr int kZeroBits = 31;
  static constexpr float kLastZero = kMiddle + kZeroBits * kZeroStep;

  struct Weights {
    Words levels[kDepth / 8][kPanels];
    Float16 scales[kPanels][kLanes];
  };
  struct Inputs {
    int8_t levels[kDepth];
    float scale;
    float minus_total;  // of the levels
    int32_t start;      // of a sum with Shifted weights: it takes kByteZero's share back out
  };
  struct Grid {
    Floats scale, zero;
  };
  struct Spread {
    Words levels[kDepth / 4][kPanels];  // a byte for each
    Grid grids[kPanels];
  };
  // (level - zero) / kZeroStep is whole and fits a byte, which saves the zero's product. It needs wide sums.
  struct Shifted {
    Words levels[kDepth / 4][kPanels];
    Floats scales[kPanels];
  };
  using Opened = std::conditional_t<kNarrowSums, Spread, Shifted>;

  // Where column k lies in its word: four columns to the bytes' low nibbles, then four to their high ones.
  static constexpr int shift(int k) { return k % 4 * 8 + k % 8 / 4 * 4; }

  static INLINE Grid grid(const Float16* scales) {
    return {load(scales), fma(to_floats(Ints(load_halves(scales)) & kZeroBits), splat(kZeroStep), splat(kMiddle))};
  }

  // Rounds with each end of the range a little inside the grid or outside it, and fits a grid to each outcome.
  static Grid choose_grid(const Floats* columns) {
    Floats low = {}, high = {}, total = {};
    for (int k = 0; k < kDepth; ++k) low = min(columns[k], low), high = max(columns[k], high), total += columns[k];
    constexpr float kLeastShare = 1 - kTop / kLastZero;  // of the longer side, that the other has on any grid
    low = min(high * kLeastShare, low), high = max(low * kLeastShare, high);
    const Floats per_range = inverse(high - low);
    Grid best = {(high - low) / kTop, kMiddle - (high + low) * per_range * kMiddle};
    Floats best_fit = {};
    for (float below : {-.1f, .4f}) {
      for (float above : {-.1f, .4f}) {
        Floats factor = (kTop + below + above) * per_range, start = -low * factor - below;
        Floats sum = {}, squares = {}, products = {};
        for (int k = 0; k < kDepth; ++k) {
          Floats level = round(clamp(fma(columns[k], factor, start), 0, kTop));
          sum += level, squares = fma(level, level, squares), products = fma(level, columns[k], products);
        }
        Floats mean = sum * (1.f / kDepth), covariance = products - mean * total;
        Floats scale = covariance * inverse(squares - mean * sum), fit = scale * covariance;
        Floats zero = mean - total * (1.f / kDepth) * inverse(scale);
        Ints better = (fit > best_fit) & (abs(zero - kMiddle) <= kLastZero - kMiddle);
        best = {better ? scale : best.scale, better ? zero : best.zero}, best_fit = better ? fit : best_fit;
      }
    }
    return best;
  }

  static void store_grid(Float16* to, Grid grid) {
    Ints code = nearest(clamp(abs(grid.zero - kMiddle) / kZeroStep, 0, kZeroBits));
    store(to, min(grid.scale, splat(60000)));
    Ints coarse = Ints(load_halves(to)) - code + (kZeroBits + 1) / 2;  // the nearest that ends in `code`
    store_halves(to, Words((coarse > 0 ? coarse & ~kZeroBits : 0) | code | ((grid.zero < kMiddle) & 0x8000)));
  }

  static void pack(Weights& block, int panel, Floats* columns) {
    hadamard_across<kDepth>(columns);
    store_grid(block.scales[panel], choose_grid(columns));
    const Grid stored = grid(block.scales[panel]);
    const Floats factor = inverse(stored.scale);
    for (int first = 0; first < kDepth; first += 8) {
      Words word = {};
      UNROLL for (int k = 0; k < 8; ++k) {
        word |= Words(nearest(clamp(fma(columns[first + k], factor, stored.zero), 0, kTop))) << shift(k);
      }
      block.levels[first / 8][panel] = word;
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row) {
    const Grid stored = grid(block.scales[panel]);
    for (int k = 0; k < kDepth; ++k) {
      row[k] = float(block.levels[k / 8][panel][lane] >> shift(k) & 15) - stored.zero[lane];
    }
    undo_hadamard<kDepth>(row, stored.scale[lane]);
  }

  static INLINE void encode(Inputs& block, Floats* x) {
    hadamard<kDepth>(x);
    Floats peaks = splat(1e-20f);  // no product of scales is subnormal, so every kind of block rounds alike
    UNROLL for (int i = 0; i < kDepth / kLanes; ++i) peaks = max(abs(x[i]), peaks);
    const float peak = max_of(peaks);
    block.scale = peak * (1.f / (127 * kDepth));
    const int total = sum_across(store_levels<kDepth / kLanes>(block.levels, x, 127 / peak))[0];
    block.minus_total = float(-total), block.start = -kByteZero * total;
  }

  static INLINE Words levels_of(const Weights& w, int k, int p) { return w.levels[k / 8][p] >> shift(k) & 0x0f0f0f0fu; }
  static INLINE Words levels_of(const Opened& w, int k, int p) { return w.levels[k / 4][p]; }
  static INLINE Grid grid_of(const Weights& w, int p) { return grid(w.scales[p]); }
  static INLINE Grid grid_of(const Spread& w, int p) { return w.grids[p]; }
  static INLINE Grid grid_of(const Shifted& w, int p) { return {w.scales[p], Floats{}}; }

  static INLINE void open(const Weights& w, Spread& opened) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      UNROLL for (int k = 0; k < kDepth; k += 4) opened.levels[k / 4][p] = levels_of(w, k, p);
      opened.grids[p] = grid_of(w, p);
    }
  }

  static INLINE void open(const Weights& w, Shifted& opened) {
    UNROLL for (int p = 0; p < kPanels; ++p) {
      const Grid stored = grid_of(w, p);
      Words offset = 128 - Words(to_ints(stored.zero / kZeroStep));
      offset |= offset << 8, offset |= offset << 16;
      UNROLL for (int k = 0; k < kDepth; k += 4) {
        opened.levels[k / 4][p] = (levels_of(w, k, p) * int(1 / kZeroStep) + offset) ^ (kByteZero ? 0 : 0x80808080u);
      }
      opened.scales[p] = stored.scale * kZeroStep;
    }
  }

  template <int Tokens, class Block>
  static INLINE void accumulate(const Block& w, const Inputs* x, Floats (&sums)[Tokens][kPanels], Prefetcher& ahead) {
    static_assert(kDepth / 2 * kTop * 127 < 32768, "a narrow sum holds a whole block");
    constexpr bool kShifted = std::is_same_v<Block, Shifted>;
    Ints dots[Tokens][kPanels];
    UNROLL for (int k = 0; k < kDepth; k += 4) {
      if (k % 8 == 0) ahead.keep_up<sizeof w.levels[0]>();
      Words weights[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) weights[p] = levels_of(w, k, p);
      if constexpr (Tokens > 1) settle(weights[0]), settle(weights[1]);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        if (k == 0) dots[t][0] = dots[t][1] = kShifted && kByteZero ? Ints(splat_word(&x[t].start)) : Ints{};
        Words inputs = splat_word(x[t].levels + k);
        UNROLL for (int p = 0; p < kPanels; ++p) settle(dots[t][p] = dot_bytes(dots[t][p], weights[p], inputs));
      }
    }
    ahead.keep_up<sizeof Weights::scales>();
    const Grid grids[] = {grid_of(w, 0), grid_of(w, 1)};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        Floats dot = to_floats(widen(dots[t][p]));
        if constexpr (!kShifted) dot = fma(grids[p].zero, splat(x[t].minus_total), dot);
        sums[t][p] = fma(dot, grids[p].scale * x[t].scale, sums[t][p]);
      }
    }
  }
};
