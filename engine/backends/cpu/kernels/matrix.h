// A Packed matrix, seen through its format.
#pragma once

#include "formats.h"
#include "wint4.h"
#include "wint8.h"

template <class F>
struct Matrix {
  using Format = F;

  explicit Matrix(const Packed& packed)
      : data(static_cast<typename F::Weights*>(packed.data)),
        strip_rows(packed.gated ? kLanes : kPanels * kLanes),
        strips(divide_up(packed.rows, strip_rows)),
        blocks(divide_up(packed.columns, F::kDepth)) {}

  typename F::Weights* strip(int index) const { return data + size_t(index) * blocks; }
  size_t strip_bytes() const { return blocks * sizeof *data; }

  typename F::Weights* data;
  int strip_rows;  // outputs of one strip
  int strips;
  int blocks;  // in one strip
};

template <class Visit>
auto with_matrix(const Packed& packed, const Visit& visit) {
  switch (packed.storage) {
    case FLOAT32: return visit(Matrix<Widened<float>>(packed));
    case FLOAT16: return visit(Matrix<Widened<Float16>>(packed));
    case BFLOAT16: return visit(Matrix<Paired>(packed));
    case WINT8: return visit(Matrix<Wint8>(packed));
    case WINT6: return visit(Matrix<Wint6>(packed));
    default: return visit(Matrix<Wint4>(packed));
  }
}
