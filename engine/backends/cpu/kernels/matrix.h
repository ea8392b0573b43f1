// A typed view of a PackedMatrix, and the dispatch from its storage code to its format. See formats.h for the layout.
#pragma once

#include "formats.h"
#include "wint4.h"
#include "wint8.h"

template <class F>
struct Matrix {
  using Format = F;

  explicit Matrix(const PackedMatrix& packed)
      : data(static_cast<typename F::Weights*>(packed.data)),
        rows_per_strip(::rows_per_strip(packed)),
        num_strips(divide_up(packed.rows, rows_per_strip)),
        blocks_per_strip(divide_up(packed.columns, F::kBlockColumns)) {}

  typename F::Weights* strip(int index) const { return data + size_t(index) * blocks_per_strip; }
  size_t strip_bytes() const { return blocks_per_strip * sizeof *data; }

  typename F::Weights* data;
  int rows_per_strip;  // counted in outputs, so a gate row and its up row count as one
  int num_strips;
  int blocks_per_strip;
};

// Calls visit(Matrix<Format>) with the format that the matrix is stored in, which must not be INTEGER.
template <class Visit>
auto with_matrix(const PackedMatrix& packed, const Visit& visit) {
  switch (packed.storage) {
    case FLOAT32: return visit(Matrix<FloatFormat<float>>(packed));
    case FLOAT16: return visit(Matrix<FloatFormat<Float16>>(packed));
    case BFLOAT16: return visit(Matrix<BFloat16Format>(packed));
    case WINT8: return visit(Matrix<Wint8>(packed));
    case WINT6: return visit(Matrix<Wint6>(packed));
    default: return visit(Matrix<Wint4>(packed));
  }
}
