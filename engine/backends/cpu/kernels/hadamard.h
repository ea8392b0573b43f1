// The Hadamard transform, which both sides of a quantised group go through.
//
// It leaves their dot product as it was, but spreads an outlier over the group. That halves the error that rounding
// does, and makes the values of every group about equally large.
#pragma once

#include "machine.h"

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

// From a group's levels back to its weights, in place.
template <int Count>
INLINE void undo_hadamard(float* row, float scale) {
  Floats values[Count / kLanes];
  std::memcpy(values, row, sizeof values);
  hadamard<Count>(values);
  for (int i = 0; i < Count / kLanes; ++i) store(row + i * kLanes, values[i] * (scale / Count));
}
