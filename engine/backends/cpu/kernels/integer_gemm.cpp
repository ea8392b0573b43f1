// The GEMM for a quantised checkpoint's matrices. It has linear.cpp's two loops, around integer_arithmetic.h.
//
// A single token reads the packed codes, as linear.cpp does. For more tokens, each strip is expanded first.
#include "epilogue.h"
#include "gemm_tuning.h"
#include "integer_arithmetic.h"

namespace {

constexpr int kIntegerTileTokens = 6;  // their 12 integer accumulators fit in AVX2's 16 registers

// Consecutive tokens of one GEMM, whose inputs are encoded as [block][token].
struct InputTile {
  const Gemm* gemm;
  int first_token, num_tokens;
  void* inputs;
};

template <class Arithmetic>
void encode_token(const InputTile& tile, int index, int middle_code) {
  const Linear& op = tile.gemm->op;
  const int columns = op.matrix.columns;
  const int32_t* order = op.matrix.integers.column_order;
  const float* x = tile.gemm->input_row(tile.first_token + index);
  const float norm_factor = op.norm_eps > 0 ? inverse_rms(x, columns, op.norm_eps) : 1;
  auto* block = static_cast<typename Arithmetic::Inputs*>(tile.inputs) + index;
  for (int first = 0; first < columns; first += kCodeBlockColumns, block += tile.num_tokens) {
    Floats values[kCodeBlockColumns / kLanes];
    UNROLL for (int i = 0; i < kCodeBlockColumns / kLanes; ++i) {
      const int k = std::min(first + i * kLanes, columns);
      auto load_columns = [&](const float* row) {
        if (!order) return load(row + k, columns - k);
        Floats gathered = {};
        for (int lane = 0; lane < std::min(kLanes, columns - k); ++lane) gathered[lane] = row[order[k + lane]];
        return gathered;
      };
      values[i] = op.gain ? load_columns(x) * norm_factor * load_columns(op.gain) : load_columns(x);
    }
    Arithmetic::encode(*block, values, middle_code);
  }
}

// Multiplies one expanded strip by one tile. With each block, it prefetches `prefetch_bytes` further bytes.
template <class Arithmetic, bool HasOffsets, int Tokens>
__attribute__((noinline)) void multiply_integer_tile(const typename Arithmetic::Expanded* block, const InputTile& tile,
                                                     int strip, uintptr_t prefetch_address, size_t prefetch_bytes) {
  const PackedMatrix& matrix = tile.gemm->op.matrix;
  const auto* x = static_cast<const typename Arithmetic::Inputs*>(tile.inputs);
  const int first_row = strip * rows_per_strip(matrix);
  UNROLL for (int t = 0; t < Tokens; ++t) prefetch_output(*tile.gemm, tile.first_token + t, first_row);
  Floats sums[Tokens][kPanels] = {};
  for (const auto* end = block + divide_up(matrix.columns, kCodeBlockColumns); block < end; ++block, x += Tokens) {
    for (size_t offset = 0; offset < prefetch_bytes; offset += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address + offset), 0, Prefetcher::kNextStripLocality);
    }
    prefetch_address += prefetch_bytes;
    Arithmetic::template accumulate<HasOffsets>([&](int index, int p) { return block->operands[index][p]; },
                                                [&](int span) -> const SpanParams& { return block->params[span]; }, x,
                                                sums);
  }
  Floats results[Tokens][kPanels];  // a copy, because `sums` stays in registers only while nothing points at it
  UNROLL for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int p = 0; p < kPanels; ++p) results[t][p] = sums[t][p];
  }
  finish_outputs(*tile.gemm, results, Tokens, tile.first_token, first_row, nullptr);
}

// The two ways to multiply a matrix whose codes are in blocks of type `Block`.
template <class Block, bool HasOffsets>
struct IntegerKernel {
  using Arithmetic = typename ArithmeticOf<Block>::Type;
  static constexpr int kSpans = Arithmetic::kSpans;

  // Multiplies one strip by several tiles of one GEMM.
  static void multiply_strip(const IntegerMatrix& matrix, int strip, const InputTile* tiles, int num_tiles,
                             const Scratch& scratch) {
    auto* expanded = scratch.as<typename Arithmetic::Expanded>();
    expand_strip(matrix, strip, expanded);
    // The prefetches of the next strip are spread over all tiles.
    const size_t prefetch_bytes = matrix.strip_bytes / matrix.num_blocks / num_tiles + 1;
    uintptr_t next_strip = reinterpret_cast<uintptr_t>(matrix.group(strip + 1, 0));
    for (const InputTile* tile = tiles; tile < tiles + num_tiles; ++tile) {
      with_constant<kIntegerTileTokens>(tile->num_tokens, [&](auto size) {
        multiply_integer_tile<Arithmetic, HasOffsets, size.value>(expanded, *tile, strip, next_strip, prefetch_bytes);
      });
      next_strip += prefetch_bytes * matrix.num_blocks;
    }
  }

  // Multiplies one token by every `strip_step`-th strip from `first_strip` on. Those are at most kStreams strips.
  static void multiply_streams(const IntegerMatrix matrix, int first_strip, int strip_step, const InputTile& tile) {
    const int num_streams = divide_up(matrix.num_strips - first_strip, strip_step);
    const size_t stream_stride = strip_step * matrix.strip_bytes;
    const size_t distance = num_streams > 1 ? kStreamPrefetchDistance : kPrefetchDistance;
    const auto* x = static_cast<const typename Arithmetic::Inputs*>(tile.inputs);
    Floats sums[kStreams][1][kPanels] = {};
    matrix.for_each_block(first_strip, [&](const char* group, int index) __attribute__((always_inline)) {
      for (int stream = 0; stream < num_streams; ++stream, group += stream_stride) {
        const Block& block = reinterpret_cast<const Block*>(group + matrix.blocks_start)[index];
        // The further line covers the parameters that lie between two blocks.
        Prefetcher prefetcher{reinterpret_cast<uintptr_t>(&block) + distance, 64};
        prefetcher.prefetch_for<sizeof block + 64>();
        Arithmetic::template accumulate<HasOffsets>(
            [&](int operand, int p) { return Arithmetic::operand(block, operand, p, matrix.format.levels); },
            [&](int span) __attribute__((always_inline)) {
              return matrix.span_params<HasOffsets>(group, index * kSpans + span);
            },
            x, sums[stream]);
      }
      ++x;
    });
    const int strip_rows = rows_per_strip(tile.gemm->op.matrix);
    for (int stream = 0; stream < num_streams; ++stream) {
      finish_outputs(*tile.gemm, sums[stream], 1, 0, (first_strip + stream * strip_step) * strip_rows, nullptr);
    }
  }

 private:
  static void expand_strip(const IntegerMatrix matrix, int strip, typename Arithmetic::Expanded* expanded) {
    matrix.for_each_block(strip, [&](const char* group, int index) __attribute__((always_inline)) {
      const Block block = reinterpret_cast<const Block*>(group + matrix.blocks_start)[index];
      UNROLL for (int operand = 0; operand < Arithmetic::kOperands; ++operand) {
        UNROLL for (int p = 0; p < kPanels; ++p) {
          expanded->operands[operand][p] = Arithmetic::operand(block, operand, p, matrix.format.levels);
        }
      }
      UNROLL for (int span = 0; span < kSpans; ++span) {
        expanded->params[span] = matrix.span_params<HasOffsets>(group, index * kSpans + span);
      }
      ++expanded;
    });
  }
};

// The functions and sizes that depend on a matrix's format.
struct IntegerDispatch {
  template <class Kernel>
  static IntegerDispatch of() {
    using Arithmetic = typename Kernel::Arithmetic;
    return {encode_token<Arithmetic>, Kernel::multiply_strip, Kernel::multiply_streams,
            sizeof(typename Arithmetic::Inputs), sizeof(typename Arithmetic::Expanded)};
  }

  void (*encode)(const InputTile&, int, int);
  void (*multiply_strip)(const IntegerMatrix&, int, const InputTile*, int, const Scratch&);
  void (*multiply_streams)(IntegerMatrix, int, int, const InputTile&);
  size_t input_bytes, expanded_bytes;  // for one block
};

// The tiles and the tasks of one GEMM.
struct GemmPlan {
  int first_tile, num_tiles, num_tile_groups;
  int first_task, num_tasks;
};

}  // namespace

void grouped_integer_gemm(Context& context, const Gemm* gemms, int num_gemms) {
  const IntegerMatrix shape(gemms->op.matrix);
  IntegerDispatch kernel;
  with_code_block(shape.format, [&](auto* type) {
    using Block = std::remove_pointer_t<decltype(type)>;
    kernel = shape.has_offsets ? IntegerDispatch::of<IntegerKernel<Block, true>>()
                               : IntegerDispatch::of<IntegerKernel<Block, false>>();
  });
  const size_t token_bytes = shape.num_blocks * kernel.input_bytes;
  context.shared_scratch.reserve(total_tokens(gemms, num_gemms) * token_bytes);
  context.reserve_thread_scratch(shape.num_blocks * kernel.expanded_bytes);

  const int num_streams = can_use_streams(context, shape.num_strips, num_gemms) ? kStreams : 1;
  std::vector<InputTile> tiles;
  std::vector<GemmPlan> plans;
  int num_tasks = 0;
  char* inputs = context.shared_scratch.as<char>();
  for (const Gemm* gemm = gemms; gemm < gemms + num_gemms; ++gemm) {
    const int num_tiles = divide_up(gemm->num_tokens, kIntegerTileTokens);
    const int num_groups = count_tile_groups(context.threads, num_tiles, kIntegerTileTokens * token_bytes,
                                             kTileGroupBytes, num_gemms * shape.num_strips);
    const int tasks_per_group = divide_up(shape.num_strips, gemm->num_tokens == 1 ? num_streams : 1);
    plans.push_back({int(tiles.size()), num_tiles, num_groups, num_tasks, num_groups * tasks_per_group});
    num_tasks += plans.back().num_tasks;
    auto first_token_of = [&](int64_t tile) { return int(tile * gemm->num_tokens / num_tiles); };
    for (int tile = 0; tile < num_tiles; ++tile) {
      tiles.push_back({gemm, first_token_of(tile), first_token_of(tile + 1) - first_token_of(tile), inputs});
      inputs += tiles.back().num_tokens * token_bytes;
    }
  }

  context.threads.parallel_for(int(tiles.size()), [&](int tile, int) {
    for (int token = 0; token < tiles[tile].num_tokens; ++token) kernel.encode(tiles[tile], token, shape.middle_code);
  });
  context.threads.parallel_for(num_tasks, [&](int task, int thread) {
    auto starts_by_task = [&](const GemmPlan& plan) { return plan.first_task <= task; };
    const GemmPlan& plan = std::partition_point(plans.begin(), plans.end(), starts_by_task)[-1];
    const InputTile* gemm_tiles = &tiles[plan.first_tile];
    IntegerMatrix matrix = shape;
    matrix.data = static_cast<char*>(gemm_tiles->gemm->op.matrix.data);
    if (gemm_tiles->gemm->num_tokens == 1) {
      return kernel.multiply_streams(matrix, task - plan.first_task, plan.num_tasks, *gemm_tiles);
    }
    const auto [group, strip] =
        context.threads.grid_cell(task - plan.first_task, plan.num_tile_groups, shape.num_strips);
    auto first_tile_of = [&](int64_t index) { return int(index * plan.num_tiles / plan.num_tile_groups); };
    kernel.multiply_strip(matrix, strip, gemm_tiles + first_tile_of(group),
                          first_tile_of(group + 1) - first_tile_of(group), context.thread_scratch[thread]);
  });
}
