// Rows into a packed matrix at load, and back out of it for the embedding lookup.
#include "matrix.h"

namespace {

template <class Format, class Element>
void pack_panel(typename Format::Weights* strip, int panel, const Element* rows, int count, const Packed& packed,
                const float* gain) {
  const int columns = packed.columns;
  for (int first = 0; first < columns; first += Format::kDepth, ++strip) {
    Floats block[Format::kDepth] = {};
    int depth = std::min(Format::kDepth, columns - first);
    for (int lane = 0; lane < std::min(count, kLanes); ++lane) {
      float row[Format::kDepth];
      const Element* source = rows + size_t(lane) * columns + first;
      for (int k = 0; k < depth; k += kLanes) store(row + k, load(source + k, depth - k));
      for (int k = 0; k < depth; ++k) block[k][lane] = row[k];
    }
    for (int k = 0; gain && k < depth; ++k) block[k] *= gain[first + k];
    for (int k = 0; packed.mean && k < depth; ++k) block[k] -= packed.mean[first + k];
    Format::pack(*strip, panel, block);
  }
}

template <class Format>
void unpack_row(const Matrix<Format>& matrix, int row, const Packed& packed, float* out) {
  const int columns = packed.columns;
  const auto* block = matrix.strip(row / matrix.strip_rows);
  for (int first = 0; first < columns; first += Format::kDepth, ++block) {
    float values[Format::kDepth];
    Format::unpack(*block, row / kLanes % kPanels, row % kLanes, values);
    std::copy_n(values, std::min(Format::kDepth, columns - first), out + first);
  }
  for (int k = 0; packed.mean && k < columns; ++k) out[k] += packed.mean[k];
}

}  // namespace

int64_t engine_packed_bytes(const Packed* packed) {
  return with_matrix(*packed, [](auto matrix) { return int64_t(matrix.strips * matrix.strip_bytes()); });
}

void engine_pack(Machine* machine, const Packed* packed, const Rows* rows) {
  with_matrix(*packed, [&](auto matrix) {
    with_element(rows->storage, [&](auto element) {
      const auto* source = static_cast<const decltype(element)*>(rows->data);
      machine->threads.run(round_up(rows->count, matrix.strip_rows) / kLanes, [&](int index, int) {
        int skipped = std::min(index * kLanes, rows->count), row = rows->first + index * kLanes;
        pack_panel<typename decltype(matrix)::Format>(
            matrix.strip(row / matrix.strip_rows), packed->gated ? rows->is_up : row / kLanes % kPanels,
            source + size_t(skipped) * packed->columns, rows->count - skipped, *packed, rows->gain);
      });
    });
  });
}

void engine_unpack(const Packed* packed, float* out) {
  with_matrix(*packed, [&](auto matrix) {
    for (int row = 0; row < packed->rows; ++row, out += packed->columns) unpack_row(matrix, row, *packed, out);
  });
}

void run(Machine& machine, const Embed& op) {
  with_matrix(op.table, [&](auto matrix) {
    machine.threads.run(int(machine.tokens.size()), [&](int row, int) {
      auto [chunk, position] = machine.tokens[row];
      int index = chunk->tokens[position] - op.first, width = op.table.columns;
      float* out = op.out + size_t(row) * width;
      if (index < 0 || index >= op.table.rows) return void(std::fill_n(out, width, 0.f));
      unpack_row(matrix, index, op.table, out);
      for (int i = 0; i < width; ++i) out[i] *= op.gain ? op.gain[i] * op.scale : op.scale;
    });
  });
}
