// Packs a checkpoint's row-major weights into the layout of formats.h, and unpacks rows for the embedding lookup.
//
// Packing has one task for each panel of kLanes rows. The task transposes a block at a time, so that a lane is a row,
// and passes it to the format's `pack`. Rows and columns past the end of the matrix are padded with zeros.
#include "integer_matrix.h"
#include "matrix.h"

namespace {

template <class Format, class Element>
void pack_panel(const Matrix<Format>& matrix, int strip, int panel, const Element* rows, int num_rows,
                const PackedMatrix& packed, const float* gain) {
  const int columns = packed.columns;
  auto* block = matrix.strip(strip);
  for (int first = 0; first < columns; first += Format::kBlockColumns, ++block) {
    Floats transposed[Format::kBlockColumns] = {};
    int width = std::min(Format::kBlockColumns, columns - first);
    for (int lane = 0; lane < std::min(num_rows, kLanes); ++lane) {
      float row[Format::kBlockColumns];
      const Element* source = rows + size_t(lane) * columns + first;
      for (int k = 0; k < width; k += kLanes) store(row + k, load(source + k, width - k));
      for (int k = 0; k < width; ++k) transposed[k][lane] = row[k];
    }
    for (int k = 0; gain && k < width; ++k) transposed[k] *= gain[first + k];
    for (int k = 0; packed.mean && k < width; ++k) transposed[k] -= packed.mean[first + k];
    Format::pack(*block, panel, transposed, matrix.width_at(first));
  }
}

template <class Format>
void unpack_row(const Matrix<Format>& matrix, int row, const PackedMatrix& packed, float* out) {
  const int columns = packed.columns;
  const auto* block = matrix.strip(row / matrix.rows_per_strip);
  for (int first = 0; first < columns; first += Format::kBlockColumns, ++block) {
    float values[Format::kBlockColumns];
    Format::unpack(*block, row / kLanes % kPanels, row % kLanes, values, matrix.width_at(first));
    std::copy_n(values, std::min(Format::kBlockColumns, columns - first), out + first);
  }
  for (int k = 0; packed.mean && k < columns; ++k) out[k] += packed.mean[k];
}

void unpack_any_row(const PackedMatrix& packed, int row, float* out) {
  if (packed.storage == INTEGER) return unpack_integer_row(packed, row, out);
  with_matrix(packed, [&](auto matrix) { unpack_row(matrix, row, packed, out); });
}

}  // namespace

int32_t engine_fp8_group_size() { return Fp8Format::kBlockColumns; }

int64_t engine_packed_bytes(const PackedMatrix* packed) {
  if (packed->storage == INTEGER) return IntegerMatrix(*packed).num_strips * IntegerMatrix(*packed).strip_bytes;
  return with_matrix(*packed, [](auto matrix) { return int64_t(matrix.num_strips * matrix.strip_bytes()); });
}

void engine_pack(Context* context, const PackedMatrix* packed, const SourceRows* rows) {
  with_matrix(*packed, [&](auto matrix) {
    using Format = typename decltype(matrix)::Format;
    const int num_panels = round_up(rows->num_rows, matrix.rows_per_strip) / kLanes;
    context->threads.parallel_for(num_panels, [&](int index, int) {
      const int source_row = std::min(index * kLanes, rows->num_rows), rows_left = rows->num_rows - source_row;
      const int row = rows->first_row + index * kLanes;
      const int panel = packed->gated ? rows->is_up : row / kLanes % kPanels;
      const int strip = row / matrix.rows_per_strip;
      const size_t first_weight = size_t(source_row) * packed->columns;
      if constexpr (std::is_same_v<Format, Fp8Format>) {
        const uint8_t* codes = static_cast<const uint8_t*>(rows->data) + first_weight;
        const float* scales = rows->scales + size_t(source_row) * matrix.blocks_per_strip;
        Format::pack_panel(matrix.strip(strip), panel, codes, scales, rows_left, packed->columns);
      } else {
        with_element_type(rows->storage, [&](auto element) {
          const auto* values = static_cast<const decltype(element)*>(rows->data) + first_weight;
          pack_panel(matrix, strip, panel, values, rows_left, *packed, rows->gain);
        });
      }
    });
  });
}

void engine_unpack(const PackedMatrix* packed, float* out) {
  for (int row = 0; row < packed->rows; ++row, out += packed->columns) unpack_any_row(*packed, row, out);
}

void run(Context& context, const Embed& op) {
  const int width = op.table.columns;
  context.threads.parallel_for(int(context.rows.size()), [&](int row, int) {
    auto [chunk, position] = context.rows[row];
    int index = chunk->tokens[position];
    if (op.index == POSITION) index = position;
    if (op.index == SEGMENT) index = position >= chunk->second_segment;
    const int table_row = index - op.first_token;
    float* out = op.out + size_t(row) * width;
    if (table_row >= 0 && table_row < op.table.rows) unpack_any_row(op.table, table_row, out);
    else std::fill_n(out, width, 0.f);  // another rank holds this token
    for (int i = 0, remaining = width; remaining > 0; i += kLanes, remaining -= kLanes) {
      Floats value = load(out + i, remaining) * (op.gain ? load(op.gain + i, remaining) * op.scale : splat(op.scale));
      if (op.residual) value += load(op.residual + size_t(row) * width + i, remaining);
      store(out + i, value, remaining);
    }
  });
}
