// wint8 and wint6 on a CPU that sums bytes in 32-bit accumulators: symmetric 8-bit or 6-bit weights times 8-bit inputs.
// A weight is code * scale.
//
// Layout. A block has up to 256 columns, with one fp16 scale for each row of weights and one float scale for each
// token. Scaling a block's sums costs as much as 12 of its columns, which is why the blocks are so wide. Weights and
// inputs both go through hadamard.h's `rotate_slices` before they are rounded, so that one scale suits all columns.
// A strip's last block is only as wide as it needs to be, in slices of 64 columns.
//
// A wint6 block is a single slice, which rounds more finely. wint6 is for the LM head, which multiplies few tokens.
#pragma once

#include "hadamard.h"
#include "symmetric_codes.h"

constexpr int kWideBlockColumns = 4 * kSliceColumns;

// What wint8, wint6 and wint4 have in common with 32-bit accumulators.
template <int BlockColumns>
struct Acc32Format {
  static constexpr int kBlockColumns = BlockColumns;
  static constexpr int kTileTokens = kRegisters == 32 ? 12 : 6;  // each has two accumulators in registers
  static constexpr int kSliceVectors = kSliceColumns / kLanes;

  // AMX loads a tile faster if each of its rows is one cache line.
  struct alignas(kHasAmx ? 64 : 4) Inputs {
    int8_t codes[kBlockColumns];
    float scale;
    int32_t compensation;  // the initial accumulator, which cancels the offset of the weights' codes
    int32_t width;         // the block's number of columns
  };

  // Rotates one panel's weights, stores the scales that fit them to `max_code`, and returns the scales' reciprocals.
  static Floats rotate_and_scale(Float16* scales, Floats* columns, int width, float max_code) {
    rotate_slices<kSliceColumns>(columns, width, [](Floats* slice) { hadamard_across<kSliceColumns>(slice); });
    Floats absmax = {};
    for (int k = 0; k < width; ++k) absmax = max(abs(columns[k]), absmax);
    return store_scales(scales, absmax / max_code);
  }

  // Undoes the rotation of one row's codes in place, and multiplies the result by `scale`.
  static void restore_row(float* row, int width, float scale) {
    Floats values[kBlockColumns / kLanes];
    std::memcpy(values, row, width * sizeof(float));
    rotate_row(values, width);
    for (int k = 0; k < width; k += kLanes) store(row + k, values[k / kLanes] * (scale / kSliceColumns));
  }

  // Encodes a block's inputs. It calls visit_sums(index, sums) for each SumColumns codes, with their sums in each lane.
  template <int SumColumns, class VisitSums>
  static INLINE void encode(Inputs& block, Floats* x, int width, int code_offset, const VisitSums& visit_sums) {
    rotate_row(x, width);
    Floats lane_absmax = splat(1e-30f);
    for (const Floats* slice = x; slice < x + width / kLanes; slice += kSliceVectors) {
      Floats slice_absmax = abs(slice[0]);
      UNROLL for (int i = 1; i < kSliceVectors; ++i) slice_absmax = max(abs(slice[i]), slice_absmax);
      lane_absmax = max(slice_absmax, lane_absmax);
    }
    const float absmax = reduce_max(lane_absmax), factor = INT8_MAX / absmax;
    Ints total = {};
    for (int k = 0; k < width; k += SumColumns) {
      const Ints sums = quantize_to_int8<SumColumns / kLanes>(block.codes + k, x + k / kLanes, factor);
      visit_sums(k / SumColumns, sums);
      total += sums;
    }
    block.scale = absmax * (1.f / (INT8_MAX * kSliceColumns));  // this also normalises the two Hadamard transforms
    block.compensation = -code_offset * butterfly_sum(total)[0];
    block.width = width;
  }

  // Adds a block's dot products, which are exact integers, to each token's sums.
  template <int Tokens, class TokenInputs, class DotAt>
  static INLINE void add_scaled(const Float16 (&row_scales)[kPanels][kLanes], const TokenInputs* x,
                                Floats (&sums)[Tokens][kPanels], const DotAt& dot_at) {
    const Floats scales[] = {load(row_scales[0]), load(row_scales[1])};
    UNROLL for (int t = 0; t < Tokens; ++t) {
      UNROLL for (int p = 0; p < kPanels; ++p) sums[t][p] = fma(dot_at(t, p), scales[p] * x[t].scale, sums[t][p]);
    }
  }

 private:
  static INLINE void rotate_row(Floats* x, int width) {
    rotate_slices<kSliceVectors>(x, width, [](Floats* slice) { hadamard<kSliceColumns>(slice); });
  }
};

template <int Bits>
struct SymmetricAcc32 : Acc32Format<Bits == 8 ? kWideBlockColumns : kSliceColumns> {
  using Base = typename SymmetricAcc32::Acc32Format;
  using Codes = SymmetricCodes<Bits>;
  static constexpr int kCodeOffset = Codes::kOffset;
  static constexpr size_t kSliceBytes = kSliceColumns / Codes::kColumns * sizeof(Codes);

  struct Weights {
    Float16 scales[kPanels][kLanes];
    Codes codes[Base::kBlockColumns / Codes::kColumns];
  };

  static void pack(Weights& block, int panel, Floats* columns, int width) {
    const Floats inverse_scale = Base::rotate_and_scale(block.scales[panel], columns, width, Codes::kMaxCode);
    for (int k = 0; k < width; k += Codes::kColumns) {
      block.codes[k / Codes::kColumns].pack(panel, columns + k, inverse_scale);
    }
  }

  static void unpack(const Weights& block, int panel, int lane, float* row, int width) {
    for (int k = 0; k < width; ++k) row[k] = block.codes[k / Codes::kColumns].code(k % Codes::kColumns, panel, lane);
    Base::restore_row(row, width, load(block.scales[panel])[lane]);
  }

  static INLINE void encode(typename Base::Inputs& block, Floats* x, int width) {
    Base::template encode<kSliceColumns>(block, x, width, kCodeOffset, [](int, Ints) {});
  }

  // Calls visit(k, p, bytes) for each four columns of each panel. The bytes include kCodeOffset.
  template <class Visit>
  static INLINE void for_each_word(const Weights& w, int width, const Visit& visit) {
    for (int first = 0; first < width; first += Codes::kColumns) {
      UNROLL for (int k = 0; k < Codes::kColumns; k += 4) {
        UNROLL for (int p = 0; p < kPanels; ++p) visit(first + k, p, w.codes[first / Codes::kColumns].bytes(k, p));
      }
    }
  }

  // `PackedBits` is the size of a weight in memory, which sets how much to prefetch. It is less than Bits if `w` has
  // been expanded.
  template <int Tokens, int PackedBits = Bits, class TokenInputs>
  static INLINE void accumulate(const Weights& w, const TokenInputs* x, Floats (&sums)[Tokens][kPanels],
                                Prefetcher& prefetcher) {
    prefetcher.prefetch_for<sizeof w.scales>();
    Ints dots[Tokens][kPanels];
    UNROLL for (int t = 0; t < Tokens; ++t) dots[t][0] = dots[t][1] = Ints(splat_word(&x[t].compensation));
    const Codes* codes = w.codes;
    size_t first = 0;
    const size_t width = Base::kBlockColumns == kSliceColumns ? kSliceColumns : x->width;
    do {
      prefetcher.prefetch_for<sizeof(Codes) * PackedBits / Bits>();
      UNROLL for (int k = 0; k < Codes::kColumns; k += 4) {
        Words weights[] = {codes->bytes(k, 0), codes->bytes(k, 1)};
        add_four_columns(dots, weights, x, first + k);
      }
      ++codes;
    } while ((first += Codes::kColumns) < width);
    Base::add_scaled(w.scales, x, sums, [&](int t, int p) { return to_floats(dots[t][p]); });
  }
};
