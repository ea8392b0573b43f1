// wint4 on a CPU that sums bytes in 32-bit accumulators. It is a compressed form of wint8_acc32.h's wint8, whose
// blocks, scales and inputs it shares. Each sub-block of 32 weights chooses 16 evenly spaced bytes for its 4-bit codes:
//
//   byte = lowest byte + code * step        weight = (byte - 128) * scale
//
// So a block expands to wint8 exactly, and a prefill is as fast as wint8's. QServe calls this progressive quantisation.
//
// Layout. In each lane:
//
//   codes         a word holds 8 columns, as nibbles.h describes
//   lowest_bytes  a word holds those of four sub-blocks
//   steps         a word holds step - 1 for all eight sub-blocks, in a nibble each
#pragma once

#include "nibbles.h"
#include "wint8_acc32.h"

struct Wint4Acc32 : Acc32Format<kWideBlockColumns> {
  static constexpr int kSubBlockColumns = 32, kSubBlocks = kBlockColumns / kSubBlockColumns;
  static constexpr int kCodeOffset = kWeightByteOffset;
  static constexpr float kMaxCode = 15, kMaxStep = 16, kZeroByte = 128;
  static constexpr int kMaxTokensWithoutExpanding = kTileTokens;

  struct Weights {
    Float16 scales[kPanels][kLanes];
    Words lowest_bytes[kSubBlocks / 4][kPanels];
    Words steps[kPanels];
    Words codes[kBlockColumns / 8][kPanels];
  };
  static constexpr size_t kSliceBytes = kSliceColumns / 8 * kPanels * sizeof(Words);
  struct Inputs : Acc32Format::Inputs {
    float code_sums[kSubBlocks];
  };
  using Expanded = SymmetricAcc32<8>::Weights;

  static void pack(Weights& block, int panel, Floats* columns, int width) {
    const Floats inverse_scale = rotate_and_scale(block.scales[panel], columns, width, INT8_MAX);
    block.steps[panel] = block.lowest_bytes[0][panel] = block.lowest_bytes[1][panel] = Words{};
    for (int sub = 0; sub < width / kSubBlockColumns; ++sub) {
      Floats* bytes = columns + sub * kSubBlockColumns;
      for (int k = 0; k < kSubBlockColumns; ++k) bytes[k] = fma(bytes[k], inverse_scale, splat(kZeroByte));
      const Grid grid = choose_grid(bytes);
      block.steps[panel] |= Words(to_ints(grid.step) - 1) << 4 * sub;
      block.lowest_bytes[sub / 4][panel] |= Words(to_ints(grid.lowest)) << sub % 4 * 8;
      for (int first = 0; first < kSubBlockColumns; first += 8) {
        Words word = {};
        UNROLL for (int k = 0; k < 8; ++k) {
          word |= Words(to_ints(grid.nearest_code(bytes[first + k]))) << nibble_offset(k);
        }
        block.codes[(sub * kSubBlockColumns + first) / 8][panel] = word;
      }
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row, int width) {
    for (int k = 0; k < width; ++k) {
      const int sub = k / kSubBlockColumns, code = block.codes[k / 8][panel][lane] >> nibble_offset(k) & 15;
      row[k] = float(lowest_byte(block, sub, panel)[lane] + code * step(block, sub, panel)[lane]) - kZeroByte;
    }
    restore_row(row, width, load(block.scales[panel])[lane]);
  }

  static INLINE void encode(Inputs& block, Floats* x, int width) {
    Acc32Format::encode<kSubBlockColumns>(block, x, width, kCodeOffset, [&](int sub, Ints sums) {
      block.code_sums[sub] = reduce_sum(to_floats(sums));
    });
  }

  // Calls visit(k, p, bytes) for each four columns of each panel, in that order. The bytes include kCodeOffset.
  template <class Visit>
  static INLINE void for_each_word(const Weights& w, int width, const Visit& visit) {
    for (size_t sub = 0; sub < size_t(width / kSubBlockColumns); ++sub) {
      // No byte exceeds 255, so several are computed at once with no carry between them.
      Words steps[kPanels], lowest[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) {
        steps[p] = step(w, sub, p) * 0x00010001u;
        lowest[p] = lowest_byte(w, sub, p) * 0x01010101u;
      }
      const Words(*codes)[kPanels] = w.codes + sub * (kSubBlockColumns / 8);
      UNROLL for (int k = 0; k < kSubBlockColumns; k += 4) {
        UNROLL for (int p = 0; p < kPanels; ++p) {
          const UnsignedShorts nibbles = UnsignedShorts(four_nibbles(codes[k / 8][p], k));
          const Words bytes = Words(nibbles * UnsignedShorts(steps[p])) + lowest[p];
          visit(sub * kSubBlockColumns + k, p, kCodeOffset ? bytes : bytes ^ 0x80808080u);
        }
      }
    }
  }

  static INLINE void expand(const Weights& w, Expanded& expanded, int width) {
    std::memcpy(expanded.scales, w.scales, sizeof w.scales);
    Words* const words = expanded.codes->words[0];
    for_each_word(w, width, [&](size_t k, int p, Words bytes) { words[k / 4 * kPanels + p] = bytes; });
  }

  template <int Tokens>
  static INLINE void accumulate(const Expanded& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    prefetcher.prefetch_for<sizeof Weights::lowest_bytes + sizeof Weights::steps>();
    SymmetricAcc32<8>::accumulate<Tokens, 4>(w, x, sums, prefetcher);
  }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    prefetcher.prefetch_for<offsetof(Weights, codes)>();
    // Applying the steps to the weights costs about as much as applying them to this many tokens' dot products.
    constexpr int kMaxTokensToMultiplyCodes = 5;
    if constexpr (Tokens <= kMaxTokensToMultiplyCodes) accumulate_codes(w, x, sums, prefetcher);
    else accumulate_bytes(w, x, sums, prefetcher);
  }

 private:
  // Expands the codes in registers.
  template <int Tokens>
  static INLINE void accumulate_bytes(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                      Prefetcher& prefetcher) {
    Ints dots[Tokens][kPanels];
    UNROLL for (int t = 0; t < Tokens; ++t) dots[t][0] = dots[t][1] = Ints(splat_word(&x[t].compensation));
    Words weights[kPanels];
    for_each_word(w, x->width, [&](size_t k, int p, Words bytes) __attribute__((always_inline)) {
      weights[p] = bytes;
      if (p < kPanels - 1) return;
      if (k % 8 == 0) prefetcher.prefetch_for<sizeof w.codes[0]>();
      add_four_columns(dots, weights, x, k);
    });
    add_scaled(w.scales, x, sums, [&](int t, int p) { return to_floats(dots[t][p]); });
  }

  // Multiplies the codes themselves. The block's dot products are then summed as floats, but they are integers below
  // 2^24, so they equal an expanded block's.
  template <int Tokens>
  static INLINE void accumulate_codes(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels],
                                      Prefetcher& prefetcher) {
    Floats block_dots[Tokens][kPanels] = {};
    for (size_t sub = 0, end = x->width / kSubBlockColumns; sub < end; ++sub) {
      const Words(*codes)[kPanels] = w.codes + sub * (kSubBlockColumns / 8);
      Ints dots[Tokens][kPanels] = {};
      UNROLL for (int k = 0; k < kSubBlockColumns; k += 4) {
        if (k % 8 == 0) prefetcher.prefetch_for<sizeof *codes>();
        Words weights[] = {four_nibbles(codes[k / 8][0], k), four_nibbles(codes[k / 8][1], k)};
        add_four_columns(dots, weights, x, sub * kSubBlockColumns + k);
      }
      UNROLL for (int p = 0; p < kPanels; ++p) {
        const Floats steps = to_floats(Ints(step(w, sub, p)));
        const Floats lowest = to_floats(Ints(lowest_byte(w, sub, p))) - kZeroByte;
        UNROLL for (int t = 0; t < Tokens; ++t) {
          block_dots[t][p] += fma(to_floats(dots[t][p]), steps, lowest * x[t].code_sums[sub]);
        }
      }
    }
    add_scaled(w.scales, x, sums, [&](int t, int p) { return block_dots[t][p]; });
  }

  // The 16 bytes that a sub-block's codes stand for.
  struct Grid {
    Floats lowest, step;

    INLINE Floats nearest_code(Floats value) const { return round(clamp((value - lowest) * (1 / step), 0, kMaxCode)); }
  };

  static INLINE Words step(const Weights& w, int sub, int p) { return (w.steps[p] >> 4 * sub & 15) + 1; }
  static INLINE Words lowest_byte(const Weights& w, int sub, int p) {
    return w.lowest_bytes[sub / 4][p] >> sub % 4 * 8 & 255;
  }

  // Rounds the values with two steps that about span their range, each at three positions. It moves each grid by the
  // mean of its errors, and returns the one with the least squared error.
  static Grid choose_grid(const Floats* values) {
    Floats low = values[0], high = values[0];
    for (int k = 1; k < kSubBlockColumns; ++k) {
      low = min(values[k], low);
      high = max(values[k], high);
    }
    const Floats exact_step = (high - low) * (1 / kMaxCode);
    Grid best = {splat(kZeroByte), splat(1)};
    Floats best_error = splat(kInfinity);
    for (float rounding : {-.5f, .5f}) {
      const Floats step = clamp(round(exact_step + rounding), 1, kMaxStep);
      const Floats max_lowest = UINT8_MAX - kMaxCode * step;
      auto nearest_valid = [&](Floats lowest) { return min(max(round(lowest), Floats{}), max_lowest); };
      for (float shift : {0.f, -.3f, .3f}) {  // in steps
        const Grid grid = {nearest_valid((low + high) * .5f + (shift - kMaxCode / 2) * step), step};
        Floats error_sum = {}, squares = {};
        for (int k = 0; k < kSubBlockColumns; ++k) {
          const Floats error = values[k] - fma(grid.nearest_code(values[k]), step, grid.lowest);
          error_sum += error;
          squares = fma(error, error, squares);
        }
        const Floats lowest = nearest_valid(grid.lowest + error_sum * (1.f / kSubBlockColumns));
        const Floats move = lowest - grid.lowest;
        const Floats error = squares - move * (2 * error_sum - kSubBlockColumns * move);
        const Ints is_better = error < best_error;
        best = {is_better ? lowest : best.lowest, is_better ? step : best.step};
        best_error = is_better ? error : best_error;
      }
    }
    return best;
  }
};
