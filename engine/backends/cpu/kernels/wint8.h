// wint8: bytes times bytes, with a scale for each 64 columns on either side.
//
// With narrow sums, 16 products share 16 bits. A dot product is at most the product of its sides' lengths, so the
// scales limit those lengths, and no sum can overflow. After the Hadamard transform that costs half a bit a side,
// and the kernel is nearly twice as fast as one that widens every product.
#pragma once

#include "formats.h"
#include "hadamard.h"

struct Wint8 {
  static constexpr int kDepth = 64, kTile = 6;
  static constexpr int kSpan = kNarrowSums ? 32 : kDepth, kSpans = kDepth / kSpan;  // columns between widenings
  static constexpr float kMost = 127;
  // Rounding 16 values adds at most 2 to a length, and rounding a scale to fp16 at most a tenth.
  static constexpr float kWeightLength = 200, kInputLength = 160;
  static_assert((kWeightLength + 2.1f) * (kInputLength + 2.1f) < 32768);

  struct Weights {
    Words levels[kDepth / 4][kPanels];
    Float16 scales[kPanels][kLanes];
  };
  struct Inputs {
    int8_t levels[kDepth];
    uint32_t starts[kSpans];  // of the sums: they take kByteZero's share back out
    float scale;
  };

  static Floats choose_scale(const Floats* columns) {
    Floats peak = {}, squares[kSpans][2] = {};
    for (int k = 0; k < kDepth; ++k) {
      peak = max(abs(columns[k]), peak);
      squares[k / kSpan][k % 4 / 2] += columns[k] * columns[k];
    }
    Floats scale = peak / kMost;
    for (int i = 0; kNarrowSums && i < 2 * kSpans; ++i) scale = max(sqrt(squares[i / 2][i % 2]) / kWeightLength, scale);
    // Among fp16's subnormals, the nearest could be much smaller.
    return ((scale > 0) & (scale < 0x1p-14f)) ? scale + 0x1p-25f : scale;
  }

  static void pack(Weights& block, int panel, Floats* columns) {
    hadamard_across<kDepth>(columns);
    store(block.scales[panel], choose_scale(columns));
    Floats factor = inverse(load(block.scales[panel]));
    for (int first = 0; first < kDepth; first += 4) {
      Words word = {};
      UNROLL for (int k = 0; k < 4; ++k) {
        Ints level = nearest(clamp(columns[first + k] * factor, -kMost, kMost));
        word |= (Words(level + kByteZero) & 0xffu) << 8 * k;
      }
      block.levels[first / 4][panel] = word;
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row) {
    for (int k = 0; k < kDepth; ++k) row[k] = int8_t((block.levels[k / 4][panel][lane] >> k % 4 * 8) - kByteZero);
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
        peaks = max(kNarrowSums && kByteZero > 0 ? max(abs(x[i] + exchange<1>(x[i])), size) : size, peaks);
        squares = fma(x[i], x[i], squares);
      }
      lengths = max(total_by_sum(squares), lengths);
    }
    if constexpr (kNarrowSums) peaks = max(sqrt(lengths) * (kMost / kInputLength), peaks);
    const float peak = max_of(peaks), factor = kMost / peak;
    block.scale = peak * (1 / (kMost * kDepth));
    UNROLL for (int span = 0; span < kSpans; ++span) {
      Ints total = store_levels<kVectors>(block.levels + span * kSpan, x + span * kVectors, factor);
      Words start = Words(total_by_sum(total) * -kByteZero);
      block.starts[span] = kNarrowSums ? (start[0] & 0xffffu) | start[2] << 16 : start[0];
    }
  }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels], Prefetcher& ahead) {
    Ints totals[Tokens][kPanels] = {};
    UNROLL for (int span = 0; span < kSpans; ++span) {
      Ints dots[Tokens][kPanels];
      UNROLL for (int k = span * kSpan; k < (span + 1) * kSpan; k += 4) {
        ahead.keep_up<sizeof w.levels[0]>();
        Words weights[] = {w.levels[k / 4][0], w.levels[k / 4][1]};
        if constexpr (Tokens > 1) settle(weights[0]), settle(weights[1]);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          if (k % kSpan == 0) dots[t][0] = dots[t][1] = kByteZero ? Ints(splat_word(x[t].starts + span)) : Ints{};
          Words inputs = splat_word(x[t].levels + k);
          UNROLL for (int p = 0; p < kPanels; ++p) settle(dots[t][p] = dot_bytes(dots[t][p], weights[p], inputs));
        }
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
