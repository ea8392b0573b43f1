// A typed view of a PackedMatrix, and the dispatch from its storage code to its format. See formats.h for the layout.
#pragma once

#include "formats.h"
#include "fp8.h"
#include "wint4_acc16.h"
#include "wint4_acc32.h"
#include "wint8_acc16.h"
#include "wint8_acc32.h"

using Wint8 = std::conditional_t<kInt16Accumulators, SymmetricAcc16<8>, SymmetricAcc32<8>>;
using Wint6 = std::conditional_t<kInt16Accumulators, SymmetricAcc16<6>, SymmetricAcc32<6>>;
using Wint4 = std::conditional_t<kInt16Accumulators, Wint4Acc16, Wint4Acc32>;

template <class Format, class = void>
constexpr bool kHasSlices = false;
template <class Format>
constexpr bool kHasSlices<Format, std::void_t<decltype(Format::kSliceBytes)>> = true;

template <class F>
struct Matrix {
  using Format = F;
  using Weights = typename F::Weights;

  explicit Matrix(const PackedMatrix& packed)
      : data(static_cast<char*>(packed.data)),
        padded_columns(round_up(packed.columns, kHasSlices<F> ? kSliceColumns : F::kBlockColumns)),
        rows_per_strip(::rows_per_strip(packed)),
        num_strips(divide_up(packed.rows, rows_per_strip)),
        blocks_per_strip(divide_up(packed.columns, F::kBlockColumns)) {}

  Weights* strip(int index) const { return reinterpret_cast<Weights*>(data + index * strip_bytes()); }

  size_t strip_bytes() const {
    size_t bytes = blocks_per_strip * sizeof(Weights);
    if constexpr (kHasSlices<F>) {
      bytes -= (blocks_per_strip * F::kBlockColumns - padded_columns) / kSliceColumns * F::kSliceBytes;
    }
    return bytes;
  }

  // Returns the width of the block that starts at a column.
  int width_at(int column) const {
    constexpr bool kVaries = kHasSlices<F> && F::kBlockColumns > kSliceColumns;
    return kVaries ? std::min(F::kBlockColumns, padded_columns - column) : F::kBlockColumns;
  }

  char* data;
  int padded_columns;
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
    case FP8: return visit(Matrix<Fp8Format>(packed));
    case WINT8: return visit(Matrix<Wint8>(packed));
    case WINT6: return visit(Matrix<Wint6>(packed));
    default: return visit(Matrix<Wint4>(packed));
  }
}
