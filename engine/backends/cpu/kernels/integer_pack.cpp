// Rearranges a quantised checkpoint's codes and parameters into the layout of integer_matrix.h, and reads rows back.
#include "integer_matrix.h"

namespace {

// One panel's rows of the source. A lane past the end of the matrix reads zeros.
struct SourcePanel {
  template <class T>
  T at(const T* values, int width, int lane, int index) const {
    return lane < num_rows && index < width ? values[size_t(first_row + lane) * width + index] : T();
  }

  int first_row, num_rows;
};

template <class Element>
void pack_parameters(const IntegerMatrix& matrix, int columns, int strip, int panel, const IntegerRows& rows,
                     SourcePanel source) {
  const IntegerFormat& format = matrix.format;
  const int num_sub_groups = format.sub_group_size ? divide_up(columns, format.sub_group_size) : 0;
  for (int group = 0; group < matrix.num_groups; ++group) {
    auto store_floats = [&](int slot, const float* values) {
      Floats vector = {};
      for (int lane = 0; lane < kLanes; ++lane) vector[lane] = source.at(values, matrix.num_groups, lane, group);
      store(reinterpret_cast<Element*>(matrix.group(strip, group)) + (slot + panel) * kLanes, vector);
    };
    auto store_bytes = [&](int start, const auto* values, int width, int index, int subtrahend) {
      char* bytes = matrix.group(strip, group) + start + panel * kLanes;
      for (int lane = 0; lane < kLanes; ++lane) bytes[lane] = char(source.at(values, width, lane, index) - subtrahend);
    };
    store_floats(0, rows.scales);
    if (format.has_minimums) store_floats(kPanels, rows.minimums);
    if (format.zero_point < 0) {
      store_bytes(matrix.zero_points_start, rows.zero_points, matrix.num_groups, group, matrix.middle_code);
    }
    for (int i = 0; i < matrix.sub_groups_per_group; ++i) {
      const int start = matrix.sub_scales_start + i * matrix.sub_group_bytes;
      const int sub_group = group * matrix.sub_groups_per_group + i;
      store_bytes(start, rows.sub_scales, num_sub_groups, sub_group, 0);
      if (format.has_minimums) store_bytes(start + matrix.kStripLanes, rows.sub_minimums, num_sub_groups, sub_group, 0);
    }
  }
}

template <class Block>
void pack_codes(const IntegerMatrix& matrix, int columns, int strip, int panel, const uint8_t* codes,
                SourcePanel source) {
  for (int first = 0; first < columns; first += kCodeBlockColumns) {
    Block* block = &matrix.block<Block>(strip, first / kCodeBlockColumns);
    uint32_t quads[kLanes][kQuadsPerBlock] = {};
    for (int lane = 0; lane < std::min(source.num_rows, kLanes); ++lane) {
      const uint8_t* row = codes + size_t(source.first_row + lane) * columns;
      std::memcpy(quads[lane], row + first, std::min(kCodeBlockColumns, columns - first));
    }
    for (auto& word : block->words) word[panel] = Words{};
    for (int quad = 0; quad < kQuadsPerBlock; ++quad) {
      Words transposed = {};
      for (int lane = 0; lane < kLanes; ++lane) transposed[lane] = quads[lane][quad];
      block->set_quad(quad, panel, transposed);
    }
  }
}

}  // namespace

void engine_pack_integers(Context* context, const PackedMatrix* packed, const IntegerRows* rows) {
  const IntegerMatrix matrix(*packed);
  const int strip_rows = rows_per_strip(*packed);
  context->threads.parallel_for(divide_up(rows->num_rows, strip_rows), [&](int index, int) {
    const int strip = rows->first_row / strip_rows + index;
    for (int first = 0; first < strip_rows; first += kLanes) {
      const int panel = packed->gated ? rows->is_up : first / kLanes;
      const SourcePanel source{index * strip_rows + first, rows->num_rows - index * strip_rows - first};
      with_element_type(matrix.format.scale_storage, [&](auto element) {
        pack_parameters<decltype(element)>(matrix, packed->columns, strip, panel, *rows, source);
      });
      with_code_block(matrix.format, [&](auto* type) {
        using Block = std::remove_pointer_t<decltype(type)>;
        pack_codes<Block>(matrix, packed->columns, strip, panel, rows->codes, source);
      });
    }
  });
}

void unpack_integer_row(const PackedMatrix& packed, int row, float* out) {
  const IntegerMatrix matrix(packed);
  const int strip = row / rows_per_strip(packed), panel = row / kLanes % kPanels, lane = row % kLanes;
  const int32_t* order = matrix.format.column_order;
  with_code_block(matrix.format, [&](auto* type) {
    using Block = std::remove_pointer_t<decltype(type)>;
    for (int first = 0; first < packed.columns; first += Block::kSpanColumns) {
      const int group_size = matrix.format.group_size;
      const SpanParams params =
          matrix.span_params<true>(matrix.group(strip, first / group_size), first % group_size / Block::kSpanColumns);
      const Block& block = matrix.block<Block>(strip, first / kCodeBlockColumns);
      for (int k = first; k < std::min(first + Block::kSpanColumns, packed.columns); ++k) {
        const uint32_t quad = block.quad(k % kCodeBlockColumns / 4, panel, matrix.format.levels)[lane];
        const int code = int(quad >> k % 4 * 8 & 255) - Block::kMiddleCode;
        out[order ? order[k] : k] = std::fma(float(code), params.scale[panel][lane], params.offset[panel][lane]);
      }
    }
  });
}
