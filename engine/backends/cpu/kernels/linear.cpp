// The fused GEMM: RMSNorm, matrix product, bias, activation and residual. A GEMV is a GEMM whose tile has one token.
//
// formats.h describes the layout of the weights, which are packed in strips of blocks. A GEMM is two parallel loops:
//
//   for each tile of up to kTileTokens tokens            one task
//     apply the norm, and encode the inputs in the format's type as [block][token]
//
//   for each tile group (tiles whose inputs fit in L2)
//     for each strip of the matrix                       one task
//       for each tile of the group                       the strip stays in cache after the first tile
//         for each block of the strip: accumulate        the micro-kernel, with its sums in registers
//         epilogue: bias, activation, residual, store
//
// A single token is limited by memory bandwidth, and on some CPUs one task then reads kStreams strips side by side.
// A "stream" here is one such sequence of consecutive memory reads, which the CPU prefetches independently.
#include "amx_formats.h"
#include "epilogue.h"
#include "gemm_tuning.h"

namespace {

// The bytes of weights that a micro-kernel reads for each prefetch that it issues.
constexpr size_t kBytesPerPrefetch = std::min<size_t>(64, kPanels * sizeof(Words));

template <class Format, class = void>
constexpr bool kCanExpand = false;
template <class Format>
constexpr bool kCanExpand<Format, std::void_t<typename Format::Expanded>> = true;

// One GEMM, divided into tasks that encode its inputs and tasks that multiply them.
template <class Format>
class GemmKernel {
  using Inputs = typename Format::Inputs;
  static constexpr int kBlockColumns = Format::kBlockColumns, kTileTokens = Format::kTileTokens;

 public:
  // All GEMMs share the same two parallel loops, so many small matrices need no more synchronisation than one.
  static void run(Context& context, const Gemm* gemms, int num_gemms) {
    const Matrix<Format> shape(gemms->op.matrix);
    const size_t num_tokens = total_tokens(gemms, num_gemms);
    const size_t padding = kIsAmx<Format> ? kTileTokens : 0;  // AMX reads a full tile even after the last token
    const size_t num_input_blocks = num_tokens * shape.blocks_per_strip + padding;
    context.shared_scratch.reserve(num_input_blocks * sizeof(Inputs) + num_tokens * sizeof(float));
    if constexpr (kCanExpand<Format>) {
      context.reserve_thread_scratch(shape.blocks_per_strip * sizeof(typename Format::Expanded));
    }
    Inputs* inputs = context.shared_scratch.as<Inputs>();
    float* mean_dots = reinterpret_cast<float*>(inputs + num_input_blocks);
    std::fill(inputs + num_tokens * shape.blocks_per_strip, inputs + num_input_blocks, Inputs{});
    const bool can_stream = !kIsAmx<Format> && can_use_streams(context, shape.num_strips, num_gemms);

    const size_t tile_bytes = kTileTokens * shape.blocks_per_strip * sizeof(Inputs);
    const size_t group_bytes = kIsAmx<Format> ? kAmxTileGroupBytes : kTileGroupBytes;
    std::vector<GemmKernel> kernels;
    kernels.reserve(num_gemms);
    int num_tiles = 0, num_tasks = 0;
    for (const Gemm* gemm = gemms; gemm < gemms + num_gemms; ++gemm) {
      const int num_tile_groups = count_tile_groups(context.threads, divide_up(gemm->num_tokens, kTileTokens),
                                                    tile_bytes, group_bytes, num_gemms * shape.num_strips);
      kernels.push_back(GemmKernel(*gemm, inputs, mean_dots, num_tile_groups, can_stream, num_tiles, num_tasks));
      inputs += size_t(gemm->num_tokens) * shape.blocks_per_strip;
      mean_dots += gemm->num_tokens;
      num_tiles += kernels.back().num_tiles_;
      num_tasks += kernels.back().num_tasks();
    }

    // Finds the GEMM that a tile or a task belongs to. `offset` is tiles_before_ or tasks_before_.
    auto owner_of = [&](int GemmKernel::*offset, int index) -> const GemmKernel& {
      auto starts_by_index = [&](const GemmKernel& kernel) { return kernel.*offset <= index; };
      return std::partition_point(kernels.begin() + 1, kernels.end(), starts_by_index)[-1];
    };
    context.threads.parallel_for(num_tiles, [&](int tile, int) {
      const GemmKernel& kernel = owner_of(&GemmKernel::tiles_before_, tile);
      kernel.encode_inputs(tile - kernel.tiles_before_);
    });
    context.threads.parallel_for(num_tasks, [&](int task, int thread) {
      const GemmKernel& kernel = owner_of(&GemmKernel::tasks_before_, task);
      kernel.run_task(context.threads, task - kernel.tasks_before_, context.thread_scratch[thread]);
    });
  }

 private:
  GemmKernel(const Gemm& gemm, Inputs* inputs, float* mean_dots, int num_tile_groups, bool can_stream, int tiles_before,
             int tasks_before)
      : gemm_(gemm),
        op_(gemm.op),
        matrix_(op_.matrix),
        inputs_(inputs),
        mean_dots_(mean_dots),
        num_tokens_(gemm.num_tokens),
        num_tiles_(divide_up(num_tokens_, kTileTokens)),
        num_tile_groups_(num_tile_groups),
        uses_streams_(can_stream && num_tokens_ == 1),
        tiles_before_(tiles_before),
        tasks_before_(tasks_before) {}

  int num_tasks() const {
    return uses_streams_ ? divide_up(matrix_.num_strips, kStreams) : num_tile_groups_ * matrix_.num_strips;
  }

  void run_task(const ThreadPool& threads, int task, const Scratch& scratch) const {
    const auto [group, strip] = threads.grid_cell(task, num_tile_groups_, matrix_.num_strips);
    auto first_tile_of = [&](int64_t index) { return int(index * num_tiles_ / num_tile_groups_); };
    if constexpr (kIsAmx<Format>) multiply_strip_amx(strip, first_tile_of(group), first_tile_of(group + 1), scratch);
    else if (uses_streams_) multiply_streams(task, num_tasks());
    else multiply_strip(strip, first_tile_of(group), first_tile_of(group + 1), scratch);
  }

  // Tokens are spread evenly over the tiles, because a tile of one token would take nearly as long as a full one.
  int first_token_of(int tile) const {
    return tile * (num_tokens_ / num_tiles_) + std::min(tile, num_tokens_ % num_tiles_);
  }
  int tile_size(int tile) const { return num_tokens_ / num_tiles_ + (tile < num_tokens_ % num_tiles_); }

  // Returns a tile's encoded inputs. They are [block][token], which is the order in which the micro-kernel reads them.
  Inputs* tile_inputs(int tile) const { return inputs_ + size_t(first_token_of(tile)) * matrix_.blocks_per_strip; }

  void encode_inputs(int tile) const {
    const int columns = op_.matrix.columns, num_tokens = tile_size(tile);
    constexpr size_t kLinesPerBlock = std::max<size_t>(sizeof(Inputs) / 64, 1);
    const float *gain = op_.gain, *mean = op_.matrix.mean;
    for (int t = 0; t < num_tokens; ++t) {
      int token = first_token_of(tile) + t;
      const float* x = gemm_.input_row(token);
      const float* next_x = gemm_.input_row(std::min(token + 1, num_tokens_ - 1));
      float norm_factor = op_.norm_eps > 0 ? inverse_rms(x, columns, op_.norm_eps) : 1;
      Inputs* block = tile_inputs(tile) + t;
      Floats mean_dot = {};
      for (int first = 0; first < columns; first += kBlockColumns, block += num_tokens) {
        UNROLL for (size_t line = 0; line < kLinesPerBlock; ++line) {
          __builtin_prefetch(reinterpret_cast<char*>(block + 1) + line * 64, 1);  // the next token's block
        }
        Floats values[kBlockColumns / kLanes];
        const int width = matrix_.width_at(first);
        UNROLL for (int i = 0; i < kBlockColumns / kLanes; ++i) {
          if (i * kLanes % kSliceColumns == 0 && i * kLanes == width) break;
          int k = std::min(first + i * kLanes, columns);
          if (i * kLanes % kFloatsPerCacheLine == 0) __builtin_prefetch(next_x + k);
          values[i] = load(x + k, columns - k);
          if (gain) values[i] = values[i] * norm_factor * load(gain + k, columns - k);
          if (mean) mean_dot = fma(values[i], load(mean + k, columns - k), mean_dot);
        }
        Format::encode(*block, values, width);
      }
      mean_dots_[token] = reduce_sum(mean_dot);
    }
  }

  // A strip that is read once streams from memory, and is prefetched a short distance ahead. Any other strip is already
  // in cache, and the prefetches of the next strip are spread over all of its tiles.
  void multiply_strip(int strip, int first_tile, int end_tile, [[maybe_unused]] const Scratch& scratch) const {
    const size_t num_tiles = end_tile - first_tile;
    const auto* weights = matrix_.strip(strip);
    auto multiply_tiles = [&](const auto* blocks, bool is_read_once) {
      const size_t distance = is_read_once ? kPrefetchDistance : matrix_.strip_bytes();
      const size_t step = (kBytesPerPrefetch + num_tiles - 1) / num_tiles;
      Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights) + distance, step};
      for (int tile = first_tile; tile < end_tile; ++tile) {
        with_constant<kTileTokens>(tile_size(tile), [&](auto size) {
          prefetcher = multiply_tile<size.value>(blocks, strip, tile, prefetcher);
        });
      }
    };
    if constexpr (kCanExpand<Format>) {
      const int num_tokens = first_token_of(end_tile) - first_token_of(first_tile);
      if (num_tokens > Format::kMaxTokensWithoutExpanding) return multiply_tiles(expand_strip(strip, scratch), false);
    }
    multiply_tiles(weights, num_tiles == 1);
  }

  // Returns a strip's blocks, which are expanded into `scratch` if the format has an expanded form.
  auto expand_strip(int strip, [[maybe_unused]] const Scratch& scratch) const {
    if constexpr (kCanExpand<Format>) {
      auto* expanded = scratch.as<typename Format::Expanded>();
      const auto* weights = matrix_.strip(strip);
      for (int block = 0; block < matrix_.blocks_per_strip; ++block) {
        Format::expand(weights[block], expanded[block], matrix_.width_at(block * kBlockColumns));
      }
      return expanded;
    } else {
      return matrix_.strip(strip);
    }
  }

  void multiply_strip_amx(int strip, int first_tile, int end_tile, const Scratch& scratch) const {
    const uintptr_t next_strip = reinterpret_cast<uintptr_t>(matrix_.strip(strip + 1));
    const size_t num_prefetch_calls = size_t(end_tile - first_tile) * matrix_.blocks_per_strip;
    RangePrefetcher prefetcher(next_strip, matrix_.strip_bytes(), num_prefetch_calls);
    const auto* blocks = expand_strip(strip, scratch);
    const typename Format::TileConfig tile_config;
    for (int tile = first_tile; tile < end_tile; ++tile) {
      const int first_token = first_token_of(tile), num_tokens = tile_size(tile);
      const int first_row = strip * matrix_.rows_per_strip;
      for (int t = 0; t < num_tokens; ++t) prefetch_output(gemm_, first_token + t, first_row);
      Floats sums[kTileTokens][kPanels];
      Format::multiply(blocks, matrix_.blocks_per_strip, tile_inputs(tile), num_tokens, sums, prefetcher);
      finish_outputs(gemm_, sums, num_tokens, first_token, first_row, mean_dots_);
    }
  }

  // Multiplies one strip by one tile. The prefetcher is passed and returned by value, so that it stays in registers.
  template <int Tokens, class Block>
  __attribute__((noinline)) Prefetcher multiply_tile(const Block* w, int strip, int tile, Prefetcher prefetcher) const {
    Floats sums[Tokens][kPanels] = {};
    const Inputs* x = tile_inputs(tile);
    const int first_token = first_token_of(tile), first_row = strip * matrix_.rows_per_strip;
    UNROLL for (int t = 0; t < Tokens; ++t) prefetch_output(gemm_, first_token + t, first_row);
    for (const Block* end = w + matrix_.blocks_per_strip; w < end; ++w, x += Tokens) {
      Format::template accumulate<Tokens>(*w, x, sums, prefetcher);
    }
    Floats results[Tokens][kPanels];  // a copy, because `sums` stays in registers only while nothing points at it
    UNROLL for (int t = 0; t < Tokens; ++t) {
      results[t][0] = sums[t][0];
      results[t][1] = sums[t][1];
    }
    finish_outputs(gemm_, results, Tokens, first_token, first_row, mean_dots_);
    return prefetcher;
  }

  // Multiplies one token by kStreams strips that are `strip_step` apart. A stream past the end of the matrix repeats
  // the last strip, and the epilogue discards its result.
  void multiply_streams(int first_strip, int strip_step) const {
    Floats sums[kStreams][1][kPanels] = {};
    const typename Format::Weights* strips[kStreams];
    UNROLL for (int s = 0; s < kStreams; ++s) {
      int strip = std::min(first_strip + s * strip_step, matrix_.num_strips - 1);
      strips[s] = matrix_.strip(strip);
      prefetch_output(gemm_, 0, strip * matrix_.rows_per_strip);
    }
    for (int block = 0; block < matrix_.blocks_per_strip; ++block) {
      UNROLL for (int s = 0; s < kStreams; ++s) {
        const auto* w = strips[s] + block;
        Prefetcher prefetcher{reinterpret_cast<uintptr_t>(w) + kStreamPrefetchDistance, kBytesPerPrefetch};
        Format::template accumulate<1>(*w, inputs_ + block, sums[s], prefetcher);
      }
    }
    UNROLL for (int s = 0; s < kStreams; ++s) {
      Floats results[1][kPanels] = {{sums[s][0][0], sums[s][0][1]}};
      finish_outputs(gemm_, results, 1, 0, (first_strip + s * strip_step) * matrix_.rows_per_strip, mean_dots_);
    }
  }

  const Gemm& gemm_;
  const Linear& op_;
  Matrix<Format> matrix_;
  Inputs* inputs_;
  float* mean_dots_;  // each token's dot product with PackedMatrix::mean
  int num_tokens_, num_tiles_, num_tile_groups_;
  bool uses_streams_;
  int tiles_before_, tasks_before_;  // the totals of the earlier GEMMs
};

}  // namespace

void grouped_gemm(Context& context, const Gemm* gemms, int num_gemms) {
  if (!num_gemms) return;
  if (gemms->op.matrix.storage == INTEGER) return grouped_integer_gemm(context, gemms, num_gemms);
  with_matrix(gemms->op.matrix, [&](auto matrix) {
    using Format = typename decltype(matrix)::Format;
#if defined(SIMD_AMX)
    if constexpr (kHasAmxKernel<Format>) {
      bool has_enough_tokens = total_tokens(gemms, num_gemms) >= size_t(num_gemms) * Amx<Format>::kMinTokens;
      if (has_enough_tokens && amx::is_permitted()) return GemmKernel<Amx<Format>>::run(context, gemms, num_gemms);
    }
#endif
    GemmKernel<Format>::run(context, gemms, num_gemms);
  });
}

void run(Context& context, const Linear& op) {
  const size_t out_width = op.out_width ? op.out_width : op.matrix.rows;
  Gemm gemm{op, context.num_rows(op.on_logit_rows), size_t(op.matrix.columns), out_width};
  if (!context.has_lora_update) gemm.op.lora_update = nullptr;
  grouped_gemm(context, &gemm, 1);
}

void run(Context& context, const HeadLinear& op) {
  std::vector<Gemm> gemms;
  const size_t num_heads = op.num_heads, out_width = op.heads->matrix.rows;
  for (size_t head = 0; head < num_heads; ++head) {
    const Linear linear = plain_linear(op.out + head * out_width, op.x + head * op.x_width, op.heads[head]);
    gemms.push_back({linear, context.num_rows(false), num_heads * op.x_width, num_heads * out_width});
  }
  grouped_gemm(context, gemms.data(), op.num_heads);
}
