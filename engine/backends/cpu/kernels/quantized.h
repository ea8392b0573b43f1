// wint8 and wint4: integer weights times integer inputs, with a scale for each group of columns.
//
// Both sides of a group go through a Hadamard transform first. It leaves their dot product as it was, but spreads
// an outlier over the group, which halves the error that rounding does.
#pragma once

#include "formats.h"

// The unnormalised transform across `Count` vectors, lane by lane.
template <int Count>
INLINE void hadamard_across(Floats* v) {
  UNROLL for (int distance = 1; distance < Count; distance *= 2) {
    UNROLL for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      Floats a = v[i], b = v[i + distance];
      v[i] = a + b;
      v[i + distance] = a - b;
    }
  }
}

template <int Distance = 1>
INLINE Floats hadamard_within(Floats v) {
  if constexpr (Distance == kLanes) return v;
  else {
    Floats sign = (lane_numbers() & Distance) == 0 ? splat(1) : splat(-1);
    return hadamard_within<2 * Distance>(fma(v, sign, exchange<Distance>(v)));
  }
}

// The unnormalised transform of `Count` consecutive values. Twice over, it multiplies them by Count.
template <int Count>
INLINE void hadamard(Floats* v) {
  UNROLL for (int i = 0; i < Count / kLanes; ++i) v[i] = hadamard_within(v[i]);
  hadamard_across<Count / kLanes>(v);
}

template <int Bits>
struct Quantized {
  static constexpr int kDepth = Bits == 8 ? 64 : 32, kTile = kRegisters == 32 ? 6 : 4;
  static constexpr int kLeast = Bits == 8 ? -127 : -8, kMost = Bits == 8 ? 127 : 7;
  static constexpr int kZero = Bits == 8 ? kByteZero : 8;  // added to every stored level
  static constexpr int kPerWord = 32 / Bits;
  static constexpr int kMostInput = Bits == 8 ? kMostByteInput : 127, kGain = Bits == 8 ? kByteGain : 1;

  struct Weights {
    Words levels[kDepth / kPerWord][kPanels];
    Float16 scales[kPanels][kLanes];
  };
  struct Inputs {
    std::conditional_t<Bits == 8, ByteInput, int8_t> levels[kDepth];
    float scale;
    int32_t correction;  // takes kZero's share back out of a dot product
  };

  // Where column k lies in its word: four columns to the bytes' low bits, then four to their high nibbles.
  static constexpr int shift(int k) { return k % 4 * 8 + k % kPerWord / 4 * 4; }

  static INLINE Floats inverse(Floats scale) { return abs(scale) > 1e-30f ? 1 / scale : Floats{}; }
  static INLINE Floats level(Floats value) { return round(clamp(value, kLeast, kMost)); }

  // Each row's scale. With 16 levels it pays to try several, clipping the peak or not, and fit by least squares.
  static Floats choose_scale(const Floats* columns) {
    Floats peak = {};
    for (int k = 0; k < kDepth; ++k) peak = abs(columns[k]) > abs(peak) ? columns[k] : peak;
    Floats best = peak / float(kLeast), best_fit = {};
    if constexpr (Bits == 4) {
      for (float peak_level : {-7.f, -7.5f, -8.f, -8.5f, -9.f, -9.5f}) {
        Floats factor = peak_level * inverse(peak), product = {}, squares = {};
        for (int k = 0; k < kDepth; ++k) {
          Floats q = level(columns[k] * factor);
          product = fma(q, columns[k], product);
          squares = fma(q, q, squares);
        }
        Floats scale = product * inverse(squares), fit = scale * product;
        best = fit > best_fit ? scale : best;
        best_fit = max(fit, best_fit);
      }
    }
    return best;
  }

  static void pack(Weights& block, int panel, Floats* columns) {
    hadamard_across<kDepth>(columns);
    store(block.scales[panel], choose_scale(columns));
    Floats factor = inverse(load(block.scales[panel]));
    for (int first = 0; first < kDepth; first += kPerWord) {
      Words word = {};
      UNROLL for (int k = 0; k < kPerWord; ++k) {
        word |= (Words(to_ints(level(columns[first + k] * factor)) + kZero) & 0xffu) << shift(k);
      }
      block.levels[first / kPerWord][panel] = word;
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row) {
    for (int k = 0; k < kDepth; ++k) {
      uint32_t stored = block.levels[k / kPerWord][panel][lane] >> shift(k) & ((1 << Bits) - 1);
      row[k] = int8_t(stored - kZero);
    }
    Floats values[kDepth / kLanes];
    std::memcpy(values, row, sizeof values);
    hadamard<kDepth>(values);
    float scale = load(block.scales[panel])[lane] / kDepth;
    for (int i = 0; i < kDepth / kLanes; ++i) store(row + i * kLanes, values[i] * scale);
  }

  static INLINE void encode(Inputs& block, Floats* x) {
    hadamard<kDepth>(x);
    Floats peaks = splat(1e-30f), total = {};
    UNROLL for (int i = 0; i < kDepth / kLanes; ++i) peaks = max(abs(x[i]), peaks);
    float peak = max_of(peaks), factor = kMostInput / peak;
    UNROLL for (int i = 0; i < kDepth / kLanes; ++i) {
      Floats q = round(x[i] * factor);
      store(block.levels + i * kLanes, to_ints(q));
      total += q;
    }
    block.scale = peak * (1.f / (kMostInput * kDepth * kGain));
    block.correction = to_ints(splat(sum_of(total) * -kZero))[0];
  }

  template <int Tokens>
  static INLINE void accumulate(const Weights& w, const Inputs* x, Floats (&sums)[Tokens][kPanels], Prefetcher& ahead) {
    Ints dots[Tokens][kPanels] = {};
    UNROLL for (int k = 0; k < kDepth; k += 4) {
      if (k % kPerWord == 0) ahead.keep_up<sizeof w.levels[0]>();
      Words weights[kPanels];
      UNROLL for (int p = 0; p < kPanels; ++p) {
        weights[p] = w.levels[k / kPerWord][p];
        if constexpr (Bits == 4) weights[p] = weights[p] >> shift(k) & 0x0f0f0f0fu;
      }
      UNROLL for (int n = 0; n < (Bits == 8 ? kByteSteps : 1) * Tokens; ++n) {
        int t = n % Tokens;
        UNROLL for (int p = 0; p < kPanels; ++p) {
          if constexpr (Bits == 8) dots[t][p] = dot_bytes(dots[t][p], weights[p], x[t].levels + k, n / Tokens);
          else dots[t][p] = dot_nibbles(dots[t][p], weights[p], x[t].levels + k);
          settle(dots[t][p]);
        }
      }
    }
    ahead.keep_up<sizeof w.scales>();
    Floats scales[] = {load(w.scales[0]), load(w.scales[1])};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        Ints dot = Bits == 8 ? dots[t][p] : finish_nibbles(dots[t][p]);
        if constexpr (kZero != 0) dot += Ints(splat_word(&x[t].correction));
        sums[t][p] = fma(to_floats(dot), scales[p] * x[t].scale, sums[t][p]);
      }
    }
  }
};
