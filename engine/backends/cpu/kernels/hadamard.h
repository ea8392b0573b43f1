// The fast Walsh-Hadamard transform, which is applied to each block of weights and of inputs before quantisation.
//
// Apart from a constant factor, it leaves their dot product unchanged. But it spreads an outlier over the whole block,
// which halves the rounding error and makes a block's values about equally large.
#pragma once

#include "context.h"

// Applies the unnormalised transform across `Count` vectors, to each lane separately.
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

// Applies the unnormalised transform across the lanes of one vector.
template <int Distance = 1>
INLINE Floats hadamard_within(Floats v) {
  if constexpr (Distance == kLanes) return v;
  else {
    Floats sign = (lane_indices() & Distance) == 0 ? splat(1) : splat(-1);
    return hadamard_within<2 * Distance>(fma(v, sign, shuffle_xor<Distance>(v)));
  }
}

// Applies the unnormalised transform to `Count` consecutive values. Applying it twice multiplies them by Count.
template <int Count>
INLINE void hadamard(Floats* v) {
  UNROLL for (int i = 0; i < Count / kLanes; ++i) v[i] = hadamard_within(v[i]);
  hadamard_across<Count / kLanes>(v);
}

// Inverts `hadamard` in place, and multiplies the result by `scale`.
template <int Count>
INLINE void inverse_hadamard(float* row, float scale) {
  Floats values[Count / kLanes];
  std::memcpy(values, row, sizeof values);
  hadamard<Count>(values);
  for (int i = 0; i < Count / kLanes; ++i) store(row + i * kLanes, values[i] * (scale / Count));
}

constexpr int kSliceColumns = 64;

// Rotates `width` columns, which are one to four slices of `SliceVectors` vectors each. It applies `transform` to each
// slice, and then mixes the slices with a Householder reflection. For four slices, that is a Hadamard transform too.
// It would only swap two slices, so those get their sum and their difference.
// Like `hadamard`, this is its own inverse apart from a constant factor.
template <int SliceVectors, class Transform>
INLINE void rotate_slices(Floats* v, int width, const Transform& transform) {
  const int num_slices = width / kSliceColumns;
  Floats* const end = v + num_slices * SliceVectors;
  Floats sums[SliceVectors] = {};
  for (Floats* slice = v; slice < end; slice += SliceVectors) {
    transform(slice);
    UNROLL for (int i = 0; i < SliceVectors; ++i) sums[i] += slice[i];
  }
  if (num_slices == 2) {
    UNROLL for (int i = 0; i < SliceVectors; ++i) {
      v[SliceVectors + i] = (v[i] - v[SliceVectors + i]) * .70710678f;
      v[i] = sums[i] * .70710678f;
    }
    return;
  }
  const Floats factor = splat(-2.f / float(num_slices));
  for (Floats* slice = v; slice < end; slice += SliceVectors) {
    UNROLL for (int i = 0; i < SliceVectors; ++i) slice[i] = fma(sums[i], factor, slice[i]);
  }
}
