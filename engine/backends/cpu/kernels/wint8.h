// wint8: bytes times bytes, with a scale for each 64 columns on either side.
//
// With narrow sums, 16 products share 16 bits. A dot product is at most the product of its sides' lengths, so the
// scales limit those lengths, and no sum can overflow. After the Hadamard transform that costs half a bit a side,
// and the kernel is nearly twice as fast as one that widens every product.
//
// Wint6 is the same with six bits a weight. Three words hold four levels each, and four more in their bytes' top bits.
#pragma once

#include "formats.h"
#include "hadamard.h"

template <int Bits>
struct Symmetric {
  static constexpr int kDepth = 64, kTile = 6;
  static constexpr int kSpan = kNarrowSums ? 32 : kDepth, kSpans = kDepth / kSpan;  // columns between widenings
  static constexpr float kMostWeight = (1 << (Bits - 1)) - 1, kMostInput = 127;
  static constexpr int kZero = Bits == 8 ? kByteZero : 1 << (Bits - 1);  // added to a level to store it
  // Rounding 16 values adds at most 2 to a length, and rounding a scale to fp16 at most a tenth.
  static constexpr float kWeightLength = 200, kInputLength = 160;
  static_assert((kWeightLength + 2.1f) * (kInputLength + 2.1f) < 32768);

  struct Weights {
    Words levels[kDepth * Bits / 32][kPanels];
    Float16 scales[kPanels][kLanes];
  };
  struct Inputs {
    int8_t levels[kDepth];
    uint32_t starts[kSpans];  // of the sums: they take kZero's share back out
    float scale;
  };

  static Floats choose_scale(const Floats* columns) {
    Floats peak = {}, squares[kSpans][2] = {};
    for (int k = 0; k < kDepth; ++k) {
      peak = max(abs(columns[k]), peak);
      squares[k / kSpan][k % 4 / 2] += columns[k] * columns[k];
    }
    Floats scale = peak / kMostWeight;
    for (int i = 0; kNarrowSums && i < 2 * kSpans; ++i) scale = max(sqrt(squares[i / 2][i % 2]) / kWeightLength, scale);
    // Among fp16's subnormals, the nearest could be much smaller.
    return ((scale > 0) & (scale < 0x1p-14f)) ? scale + 0x1p-25f : scale;
  }

  // The stored levels of the four columns from k on, a byte for each.
  static INLINE Words levels_of(const Weights& w, int k, int p) {
    if constexpr (Bits == 8) return w.levels[k / 4][p];
    auto word = [&](int i) { return w.levels[k / 16 * 3 + i][p]; };
    if (k % 16 < 12) return word(k % 16 / 4) & 0x3f3f3f3fu;
    return (word(0) >> 6 & 0x03030303u) | (word(1) >> 4 & 0x0c0c0c0cu) | (word(2) >> 2 & 0x30303030u);
  }

  // In column order.
  static INLINE void put_levels(Weights& w, int k, int p, Words levels) {
    if constexpr (Bits == 8) w.levels[k / 4][p] = levels;
    else if (k % 16 < 12) w.levels[k / 16 * 3 + k % 16 / 4][p] = levels;
    else for (int i = 0; i < 3; ++i) w.levels[k / 16 * 3 + i][p] |= levels << (6 - 2 * i) & 0xc0c0c0c0u;
  }

  static void pack(Weights& block, int panel, Floats* columns) {
    hadamard_across<kDepth>(columns);
    store(block.scales[panel], choose_scale(columns));
    Floats factor = inverse(load(block.scales[panel]));
    for (int first = 0; first < kDepth; first += 4) {
      Words word = {};
      UNROLL for (int k = 0; k < 4; ++k) {
        Ints level = nearest(clamp(columns[first + k] * factor, -kMostWeight, kMostWeight));
        word |= (Words(level + kZero) & 0xffu) << 8 * k;
      }
      put_levels(block, first, panel, word);
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row) {
    for (int k = 0; k < kDepth; ++k) row[k] = int8_t((levels_of(block, k, panel)[lane] >> k % 4 * 8) - kZero);
    undo_hadamard<kDepth>(row, load(block.scales[panel])[lane]);
  }

  // Each lane gets the total of the lanes whose products end in the same sum as its own.
  template <class V>
  static INLINE V total_by_sum(V v) {
    v = sum_across<kLanes / 2, 4>(v + exchange<1>(v));
    return kNarrowSums ? v : v + exchange<2>(v);
  }

  static INLINE void encode(Inputs& block, Floats* x) {
    constexpr int kVectors = kSpan / kLanes;
    hadamard<kDepth>(x);
    Floats peaks = splat(1e-30f), lengths = {};
    UNROLL for (int span = 0; span < kSpans; ++span) {
      Floats squares = {};
      UNROLL for (int i = span * kVectors; i < (span + 1) * kVectors; ++i) {
        // Two inputs of one sign count together, since both may meet a stored weight of 255.
        Floats size = abs(x[i]);
        peaks = max(kNarrowSums && kZero == 128 ? max(abs(x[i] + exchange<1>(x[i])), size) : size, peaks);
        squares = fma(x[i], x[i], squares);
      }
      lengths = max(total_by_sum(squares), lengths);
    }
    if constexpr (kNarrowSums) peaks = max(sqrt(lengths) * (kMostInput / kInputLength), peaks);
    const float peak = max_of(peaks), factor = kMostInput / peak;
    block.scale = peak * (1 / (kMostInput * kDepth));
    UNROLL for (int span = 0; span < kSpans; ++span) {
      Ints total = store_levels<kVectors>(block.levels + span * kSpan, x + span * kVectors, factor);
      Words start = Words(total_by_sum(total) * -kZero);
      block.starts[span] = kNarrowSums ? (start[0] & 0xffffu) | start[2] << 16 : start[0];
    }
  }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels], Prefetcher& ahead) {
    Ints totals[Tokens][kPanels] = {};
    UNROLL for (int span = 0; span < kSpans; ++span) {
      Ints dots[Tokens][kPanels];
      UNROLL for (int t = 0; t < Tokens; ++t) {
        dots[t][0] = dots[t][1] = kZero ? Ints(splat_word(x[t].starts + span)) : Ints{};
      }
      auto add_columns = [&](int k) __attribute__((always_inline)) {
        if (k % 16 < 2 * Bits) ahead.keep_up<sizeof w.levels[0]>();
        Words weights[] = {levels_of(w, k, 0), levels_of(w, k, 1)};
        if constexpr (Tokens > 1) settle(weights[0]), settle(weights[1]);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          Words inputs = splat_word(x[t].levels + k);
          UNROLL for (int p = 0; p < kPanels; ++p) settle(dots[t][p] = dot_bytes(dots[t][p], weights[p], inputs));
        }
      };
      if constexpr (kDeepQueues && Tokens == 1 && Bits == 8) {  // unrolled, it reads memory a tenth slower there
        _Pragma("GCC unroll 2") for (int k = span * kSpan; k < (span + 1) * kSpan; k += 4) add_columns(k);
      } else {
        UNROLL for (int k = span * kSpan; k < (span + 1) * kSpan; k += 4) add_columns(k);
      }
      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int p = 0; p < kPanels; ++p) totals[t][p] += widen(dots[t][p]);
      }
    }
    ahead.keep_up<sizeof w.scales>();
    Floats scales[] = {load(w.scales[0]), load(w.scales[1])};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        sums[t][p] = fma(to_floats(totals[t][p]), scales[p] * x[t].scale, sums[t][p]);
      }
    }
  }
};

using Wint8 = Symmetric<8>;
using Wint6 = Symmetric<6>;
