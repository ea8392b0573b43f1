// Multi-head latent attention (MLA) in its absorbed form, fused with the latent's norm, RoPE and the cache write.
//
// Layout. A page holds its tokens' rows one after another, and a row is [latent | RoPE key]. All heads read the same
// rows: the whole row is the key, and the latent is also the value. A query is one head of one token, and a SIMD lane
// is a query. So the elements of a row are broadcast, and nothing is summed across lanes.
//
// Loops.
//
//   for each tile of up to kMlaTileQueries queries of one sequence   one task
//     for each KV split of kMlaSplitSize positions                   one task each, if tiles are few
//       for each step of kSoftmaxStep positions                      one update of the online softmax
//         convert the rows to float;  scores = Q K;  rescale the state;  add weights V
//     merge the splits' softmax states in order, and divide by the sum of the weights
//
// Batch invariance. Steps and splits start at fixed positions, and a masked position adds exactly nothing. So a query's
// result depends neither on the other queries in its tile nor on which thread computes a split.
#include "context.h"

namespace {

// These follow from the register count: the inner loop keeps kTileVectors * kUnroll accumulators in registers.
constexpr int kTileVectors = 2, kMlaTileQueries = kTileVectors * kLanes;
constexpr int kUnroll = kRegisters == 32 ? 12 : 6;  // positions, or dimensions, that are accumulated at once

// The other sizes are estimates. The first two affect rounding.
constexpr int kSoftmaxStep = 96;                 // positions whose float rows stay in L2
constexpr int kMlaSplitSize = 4 * kSoftmaxStep;  // trades parallelism against the cost of merging
constexpr int kMinTilesPerThread = 8;            // with fewer, each KV split becomes a task
constexpr int kMaxSplitTasks = 2048;             // limits memory, because each of them keeps a TileState

constexpr float kInitialMax = -1e30f;  // finite, so that subtracting it from itself gives 0

using PerQuery = Floats[kTileVectors];  // one float for each query of a tile

int rope_dim(const MLAAttention& op) { return 2 * op.rope_pairs; }
int row_dim(const MLAAttention& op) { return op.latent_dim + rope_dim(op); }

template <class To, class From>
void convert(To* to, const From* from, int count, float scale = 1) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i) * scale, count - i);
}

// The row of a sliding-window layer: [latent as Float8 | a float scale for each group of it | RoPE key as BFloat16].
struct PackedRow {
  static int bytes(const MLAAttention& op) { return rope_offset(op) + rope_dim(op) * int(sizeof(BFloat16)); }
  static int rope_offset(const MLAAttention& op) {
    return op.latent_dim + op.latent_dim / op.scale_group_size * int(sizeof(float));
  }

  static void write(const MLAAttention& op, char* row, float* values) {
    for (int first = 0; first < op.latent_dim; first += op.scale_group_size) {
      float* group = values + first;
      float absmax = op.min_absmax;
      for (int i = 0; i < op.scale_group_size; ++i) absmax = std::max(absmax, std::abs(group[i]));
      float scale = absmax / kMaxFloat8;
      for (int i = 0; i < op.scale_group_size; ++i) group[i] /= scale;
      std::memcpy(row + op.latent_dim + first / op.scale_group_size * sizeof scale, &scale, sizeof scale);
    }
    convert(reinterpret_cast<Float8*>(row), values, op.latent_dim);
    convert(reinterpret_cast<BFloat16*>(row + rope_offset(op)), values + op.latent_dim, rope_dim(op));
  }

  static void read(const MLAAttention& op, const char* row, float* values) {
    for (int first = 0; first < op.latent_dim; first += op.scale_group_size) {
      float scale = load_as<float>(row + op.latent_dim + first / op.scale_group_size * sizeof scale);
      convert(values + first, reinterpret_cast<const Float8*>(row) + first, op.scale_group_size, scale);
    }
    convert(values + op.latent_dim, reinterpret_cast<const BFloat16*>(row + rope_offset(op)), rope_dim(op));
  }
};

// Reads and writes one sequence's rows in one layer's cache, converting them to and from float.
class SequenceCache {
 public:
  SequenceCache(const Context& context, const MLAAttention& op, const Chunk* chunk)
      : op_(op), page_table_(context.page_table(chunk, op.cache_group)), row_bytes_(engine_mla_row_width(&op)) {
    if (op.storage != UINT8) with_cache_element_type(op.storage, [&](auto element) { row_bytes_ *= sizeof element; });
  }

  // This may overwrite `values`.
  void write(int position, float* values) const {
    char* row = row_at(position);
    if (op_.storage == UINT8) return PackedRow::write(op_, row, values);
    with_cache_element_type(op_.storage, [&](auto element) {
      convert(reinterpret_cast<decltype(element)*>(row), values, row_dim(op_));
    });
  }

  void read(int position, float* values) const {
    const char* row = row_at(position);
    if (op_.storage == UINT8) return PackedRow::read(op_, row, values);
    with_cache_element_type(op_.storage, [&](auto element) {
      convert(values, reinterpret_cast<const decltype(element)*>(row), row_dim(op_));
    });
  }

  void prefetch(int position) const {
    const char* row = row_at(position);
    for (size_t offset = 0; offset < row_bytes_; offset += 64) __builtin_prefetch(row + offset, 0, 2);
  }

 private:
  char* row_at(int position) const {
    size_t page = page_table_[position / op_.block_size];
    return static_cast<char*>(op_.cache) + (page * op_.block_size + position % op_.block_size) * row_bytes_;
  }

  const MLAAttention& op_;
  const int32_t* const page_table_;
  size_t row_bytes_;
};

// A view of a tile's online softmax state over some positions.
class TileState {
 public:
  // Returns the size of a state, counted in PerQuery.
  static size_t size(const MLAAttention& op) { return 2 + round_up(op.latent_dim, kUnroll); }

  TileState(const MLAAttention& op, PerQuery* memory)
      : max_score(memory[0]), weight_sum(memory[1]), weighted_values(memory + 2), op_(op) {}

  void clear() const {
    std::memset(static_cast<void*>(weight_sum), 0, (size(op_) - 1) * sizeof(PerQuery));  // and weighted_values
    for (Floats& vector : max_score) vector = splat(kInitialMax);
  }

  void merge(const TileState& next) const {
    for (int v = 0; v < kTileVectors; ++v) {
      Floats new_max = max(max_score[v], next.max_score[v]);
      Floats rescale = exp(max_score[v] - new_max);
      Floats next_rescale = exp(next.max_score[v] - new_max);
      max_score[v] = new_max;
      weight_sum[v] = fma(next.weight_sum[v], next_rescale, weight_sum[v] * rescale);
      for (int d = 0; d < op_.latent_dim; ++d) {
        weighted_values[d][v] = fma(next.weighted_values[d][v], next_rescale, weighted_values[d][v] * rescale);
      }
    }
  }

  PerQuery& max_score;
  PerQuery& weight_sum;             // the sum of exp(score - max_score)
  PerQuery* const weighted_values;  // one for each dimension of the latent

 private:
  const MLAAttention& op_;
};

// Up to kMlaTileQueries consecutive queries of one sequence. Query q is head q % heads of the step's row q / heads.
struct Tile {
  const Chunk* chunk;
  size_t first_query;
  int num_queries;
  int first_position, end_position;  // the positions that any of the queries sees
  int splits_before;                 // the total num_splits() of all earlier tiles

  int first_split() const { return first_position / kMlaSplitSize; }
  int num_splits() const { return divide_up(end_position, kMlaSplitSize) - first_split(); }
};

// The attention of one tile, on one thread.
class TileTask {
 public:
  // The stride is an odd number of cache lines, so that one column of all rows spreads over the sets of L1.
  static size_t row_stride(const MLAAttention& op) {
    return (divide_up(row_dim(op) + kUnroll, kFloatsPerCacheLine) | 1) * kFloatsPerCacheLine;
  }

  // The scratch holds merged_state, split_state, queries_, scores_ and rows_, in this order.
  static size_t scratch_bytes(const MLAAttention& op) {
    return (2 * TileState::size(op) + row_dim(op) + kSoftmaxStep) * sizeof(PerQuery) +
           kSoftmaxStep * row_stride(op) * sizeof(float);
  }

  TileTask(const Context& context, const MLAAttention& op, const Tile& tile, int thread)
      : merged_state(op, context.thread_scratch[thread].as<PerQuery>()),
        split_state(op, context.thread_scratch[thread].as<PerQuery>() + TileState::size(op)),
        context_(context),
        op_(op),
        cache_(context, op, tile.chunk),
        tile_(tile),
        row_stride_(row_stride(op)),
        queries_(context.thread_scratch[thread].as<PerQuery>() + 2 * TileState::size(op)),
        scores_(queries_ + row_dim(op)),
        rows_(reinterpret_cast<float*>(scores_ + kSoftmaxStep)) {}

  // Builds each query in rows_, and then scales and transposes it into queries_. Unused lanes repeat the last query.
  void load_queries() {
    for (int lane = 0; lane < kMlaTileQueries; ++lane) {
      size_t query = tile_.first_query + std::min(lane, tile_.num_queries - 1);
      size_t row = query / op_.heads;
      float* rope_part = std::copy_n(op_.absorbed + query * op_.latent_dim, op_.latent_dim, rows_);
      std::copy_n(op_.queries + (query + 1) * op_.query_dim - rope_dim(op_), rope_dim(op_), rope_part);
      apply_rope(rope_part, op_.rope_table + row * rope_dim(op_), op_.rope_pairs, op_.interleaved);
      float* column = reinterpret_cast<float*>(queries_) + lane;
      for (int d = 0, dim = row_dim(op_); d < dim; ++d) column[d * kMlaTileQueries] = rows_[d] * op_.scale;
      query_positions_[lane / kLanes][lane % kLanes] = context_.rows[row].position;
    }
  }

  void attend_split(int split, const TileState& state) const {
    state.clear();
    for (int step_start = split * kMlaSplitSize; step_start < (split + 1) * kMlaSplitSize; step_start += kSoftmaxStep) {
      int first = std::max(step_start, tile_.first_position);
      int end = std::min(step_start + kSoftmaxStep, tile_.end_position);
      if (first >= end) continue;
      if (tile_.num_queries > kLanes) softmax_step<kTileVectors>(first, end, state);
      else softmax_step<1>(first, end, state);
    }
  }

  // Normalises merged_state, and transposes it into the output.
  void write_output() const {
    for (int lane = 0; lane < tile_.num_queries; ++lane) {
      const float* column = reinterpret_cast<const float*>(merged_state.weighted_values) + lane;
      float inverse_sum = 1 / merged_state.weight_sum[lane / kLanes][lane % kLanes];
      float* out = op_.out + (tile_.first_query + lane) * op_.latent_dim;
      for (int d = 0; d < op_.latent_dim; ++d) out[d] = column[d * kMlaTileQueries] * inverse_sum;
    }
  }

  const TileState merged_state, split_state;

 private:
  template <int Vectors>
  void softmax_step(int first, int end, const TileState& state) const {
    const int count = end - first;
    for (int done = 0; done < count; done += kUnroll) {
      for (int i = done; i < done + kUnroll; ++i) {
        float* row = rows_ + i * row_stride_;
        cache_.read(std::min(first + i, end - 1), row);
        std::fill_n(row + row_dim(op_), kUnroll, 0.f);  // the loop over dimensions below may read past the row
        cache_.prefetch(std::min(first + i + kUnroll, tile_.end_position - 1));
      }
      multiply<Vectors>(scores_ + done, nullptr, queries_, row_dim(op_), rows_ + done * row_stride_, 1, row_stride_);
    }
    PerQuery rescale;
    for (int v = 0; v < Vectors; ++v) rescale[v] = scores_to_weights(v, first, count, state);
    for (int d = 0; d < op_.latent_dim; d += kUnroll) {
      multiply<Vectors>(state.weighted_values + d, rescale, scores_, count, rows_ + d, row_stride_, 1);
    }
  }

  // Masks the scores of vector `v`, replaces them by exp(score - max), and updates the state's max and sum.
  // Returns the factor by which the state's weighted values must be rescaled.
  Floats scores_to_weights(int v, int first, int count, const TileState& state) const {
    Floats new_max = state.max_score[v];
    for (int i = 0; i < count; ++i) {
      // A future position has a negative distance, which is larger than any window when it is read as unsigned.
      Ints distance = query_positions_[v] - (first + i);
      scores_[i][v] = Words(distance) < uint32_t(op_.window) ? scores_[i][v] : splat(-kInfinity);
      new_max = max(scores_[i][v], new_max);
    }
    Floats rescale = exp(state.max_score[v] - new_max);
    Floats weight_sum = state.weight_sum[v] * rescale;
    for (int i = 0; i < count; ++i) {
      Floats weights = exp(scores_[i][v] - new_max);
      scores_[i][v] = weights;
      weight_sum += weights;
    }
    state.max_score[v] = new_max;
    state.weight_sum[v] = weight_sum;
    return rescale;
  }

  // The micro-kernel of both products. For each r below kUnroll, with k running up to `depth`:
  //   out[r] = out[r] * rescale + sum over k of vectors[k] * scalars[k * k_stride + r * r_stride]
  // If `rescale` is null, the old out[r] is not read.
  template <int Vectors>
  static __attribute__((noinline)) void multiply(PerQuery* out, const Floats* rescale, const PerQuery* vectors,
                                                 int depth, const float* scalars, size_t k_stride, size_t r_stride) {
    Floats sums[kUnroll][Vectors];
    UNROLL for (int n = 0; n < kUnroll * Vectors; ++n) {
      const int r = n / Vectors, v = n % Vectors;
      sums[r][v] = rescale ? out[r][v] * rescale[v] : Floats{};
    }
    for (const PerQuery* end = vectors + depth; vectors < end; ++vectors, scalars += k_stride) {
      UNROLL for (int r = 0; r < kUnroll; ++r) {
        Floats scalar = splat(scalars[r * r_stride]);
        UNROLL for (int v = 0; v < Vectors; ++v) pin_to_register(sums[r][v] = fma((*vectors)[v], scalar, sums[r][v]));
      }
    }
    UNROLL for (int n = 0; n < kUnroll * Vectors; ++n) out[n / Vectors][n % Vectors] = sums[n / Vectors][n % Vectors];
  }

  const Context& context_;
  const MLAAttention& op_;
  const SequenceCache cache_;
  const Tile& tile_;
  const size_t row_stride_;
  PerQuery* const queries_;  // [row_dim]
  PerQuery* const scores_;   // [kSoftmaxStep]: scores, and then softmax weights
  float* const rows_;        // [kSoftmaxStep][row_stride_]: the cache rows of one softmax step, as floats
  Ints query_positions_[kTileVectors] = {};
};

// Writes one token's [norm(latent) | RoPE(key)] to the cache. `values` is workspace for one row.
void write_kv(const Context& context, const MLAAttention& op, int row, float* values) {
  const float* x = op.compressed_kv + size_t(row) * row_dim(op);
  float norm_factor = inverse_rms(x, op.latent_dim, op.norm_eps);
  for (int d = 0; d < row_dim(op); ++d) values[d] = d < op.latent_dim ? x[d] * norm_factor * op.gain[d] : x[d];
  apply_rope(values + op.latent_dim, op.rope_table + size_t(row) * rope_dim(op), op.rope_pairs, op.interleaved);
  SequenceCache(context, op, context.rows[row].chunk).write(context.rows[row].position, values);
}

// Returns the step's tiles, and the total number of their KV splits.
std::pair<std::vector<Tile>, int64_t> make_tiles(const Context& context, const MLAAttention& op) {
  std::vector<Tile> tiles;
  int64_t num_splits = 0;
  for (size_t query = 0; query < context.rows.size() * op.heads; query += tiles.back().num_queries) {
    auto [chunk, position] = context.rows[query / op.heads];
    size_t queries_left_in_chunk = size_t(chunk->stop - position) * op.heads - query % op.heads;
    int num_queries = int(std::min<size_t>(kMlaTileQueries, queries_left_in_chunk));
    int end_position = context.rows[(query + num_queries - 1) / op.heads].position + 1;
    int first_position = std::max(position + 1 - op.window, 0);
    tiles.push_back({chunk, query, num_queries, first_position, end_position, int(num_splits)});
    num_splits += tiles.back().num_splits();
  }
  return {std::move(tiles), num_splits};
}

}  // namespace

int32_t engine_mla_row_width(const MLAAttention* op) {
  return op->storage == UINT8 ? PackedRow::bytes(*op) : row_dim(*op);
}

void run(Context& context, const MLAAttention& op) {
  context.reserve_thread_scratch(TileTask::scratch_bytes(op));
  context.threads.parallel_for(context.num_rows(false), [&](int row, int thread) {
    write_kv(context, op, row, context.thread_scratch[thread].as<float>());
  });

  const auto tiling = make_tiles(context, op);
  const std::vector<Tile>& tiles = tiling.first;
  const int64_t num_splits = tiling.second;
  const int num_threads = context.threads.size();
  // A few tiles with long contexts cannot keep all threads busy, so each of their KV splits becomes a task.
  const bool split_kv =
      num_threads > 1 && int(tiles.size()) < kMinTilesPerThread * num_threads && num_splits <= kMaxSplitTasks;
  auto shared_state = [&](int index) {
    return TileState(op, context.shared_scratch.as<PerQuery>() + index * TileState::size(op));
  };
  if (split_kv) {
    context.shared_scratch.reserve(num_splits * TileState::size(op) * sizeof(PerQuery));
    context.threads.parallel_for(int(num_splits), [&](int index, int thread) {
      auto starts_by_index = [&](const Tile& tile) { return tile.splits_before <= index; };
      const Tile& tile = std::partition_point(tiles.begin(), tiles.end(), starts_by_index)[-1];
      TileTask task(context, op, tile, thread);
      task.load_queries();
      task.attend_split(tile.first_split() + index - tile.splits_before, shared_state(index));
    });
  }
  context.threads.parallel_for(int(tiles.size()), [&](int index, int thread) {
    const Tile& tile = tiles[index];
    TileTask task(context, op, tile, thread);
    if (!split_kv) task.load_queries();
    task.merged_state.clear();
    for (int i = 0; i < tile.num_splits(); ++i) {
      if (!split_kv) task.attend_split(tile.first_split() + i, task.split_state);
      task.merged_state.merge(split_kv ? shared_state(tile.splits_before + i) : task.split_state);
    }
    task.write_output();
  });
}
