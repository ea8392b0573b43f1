// Paged attention, fused with the QK norm, RoPE and the KV cache write. This file divides the work into tasks, and
// float_attention.h, int16_attention.h and int8_attention.h have the inner loops.
//
// Loops. A query is one query head of one token.
//
//   for each KV head and query block (consecutive tokens of a sequence)    one task
//     for each KV split of kSplitSize positions                            one task each, if the block is much work
//       for each tile of up to kTileQueries queries                        the tile shares one read of K and V
//         scores = Q K;  weights = exp(scores - max);  weighted values = weights V
//     merge the splits' softmax states in order, as in flash-decoding, and divide by the sum of the weights
//
// Batch invariance. Keys and values are always read back from the cache, and a position's split is fixed. So a query's
// result does not depend on how its sequence was chunked, or on which thread computes a split.
#include <numeric>

#include "float_attention.h"
#include "int8_attention.h"

namespace {

// No task should be more than this fraction of a thread's work. It is an estimate that trades load balance against a
// further parallel loop.
constexpr int kMinTasksPerThread = 8;

// A task with more queries spends less time on each for reading a split. More than this gains nothing on a Xeon.
constexpr int kMaxJoinedQueries = 288;

// Returns the positions that the causal mask and the sliding window let a row see.
Range visible_positions(const Attention& op, RowPosition row) {
  if (op.bidirectional) return {0, row.chunk->stop};
  return {std::max(row.position + 1 - op.window, 0), row.position + 1};
}

// Returns the positions that any token of a block sees.
Range visible_positions(const Context& context, const Attention& op, QueryBlock block) {
  return {visible_positions(op, context.rows[block.first_row]).first,
          visible_positions(op, context.rows[block.first_row + block.num_tokens - 1]).end};
}

// If a block is its sequence's whole chunk, no other block reads its keys and values. It then writes each of them just
// before it reads that split, which saves a parallel loop.
bool is_whole_chunk(const Context& context, QueryBlock block) {
  const Chunk* chunk = context.rows[block.first_row].chunk;
  return block.num_tokens == chunk->stop - chunk->start;
}

// The attention of one query block over one KV head, on one thread.
// Queries are numbered token by token, and within a token by query head.
template <class Kernel>
class AttentionTask {
 public:
  // The scratch holds head_buffer_, split_states_, merged_states_, visible_, query_indices_ and the kernel's scratch.
  static size_t scratch_bytes(const Attention& op, int num_queries) {
    return own_scratch_floats(op, num_queries) * sizeof(float) + Kernel::scratch_bytes(op, num_queries);
  }

  AttentionTask(const Context& context, const Attention& op, int kv_head, QueryBlock block, int thread)
      : op_(op),
        kv_head_(kv_head),
        block_(block),
        rows_(&context.rows[block.first_row]),
        is_whole_chunk_(is_whole_chunk(context, block)),
        head_dim_(op.head_dim),
        num_heads_(op.group_starts[op.kv_heads]),
        first_head_(op.group_starts[kv_head]),
        group_size_(op.group_starts[kv_head + 1] - first_head_),
        num_queries_(block.num_tokens * group_size_),
        positions_(visible_positions(context, op, block)),
        head_buffer_(context.thread_scratch[thread].as<float>()),
        split_states_(head_buffer_ + SoftmaxState::num_floats(head_dim_)),
        merged_states_(split_states_ + num_queries_ * SoftmaxState::num_floats(head_dim_)),
        visible_(reinterpret_cast<Range*>(merged_states_ + num_queries_ * SoftmaxState::num_floats(head_dim_))),
        query_indices_(reinterpret_cast<int*>(visible_ + num_queries_)),
        kernel_(op, context.page_table(rows_->chunk, op.cache_group), kv_head, num_queries_,
                head_buffer_ + own_scratch_floats(op, num_queries_)) {
    for (int token = 0; token < block.num_tokens; ++token) {
      std::fill_n(visible_ + token * group_size_, group_size_, visible_positions(op, rows_[token]));
    }
  }

  // Writes the keys and values of the block's tokens to the cache.
  void write_kv() const { write_kv({rows_->position, rows_->position + block_.num_tokens}); }

  // Computes the outputs.
  void attend() {
    merge_and_write_output([&](int split) { return attend_split(split, split_states_); });
  }

  // These two do the work of attend in separate tasks: first each split, and then the merge.
  // attend_split computes every query's softmax state over one split into `states`, and returns `states`.
  float* attend_split(int split, float* states) {
    const Range positions = positions_.within_split(split);
    if (!queries_loaded_) prefetch_queries();
    if (is_whole_chunk_) {
      kernel_.preload(positions);  // no other task has just read these pages, so they are not in the CPU's cache
      write_kv({std::max(positions.first, rows_->position), positions.end});
    }
    if (!std::exchange(queries_loaded_, true)) load_queries();
    kernel_.begin_split(positions);
    const auto [first_query, end_query] = queries_that_see(split);
    QueryList queries{query_indices_, end_query - first_query, head_dim_, visible_, states};
    std::iota(queries.indices, queries.indices + queries.size, first_query);
    if constexpr (std::is_same_v<Kernel, Int8Attention>) kernel_.attend_distant(split, queries);
    for (int first = 0; first < queries.size; first += kTileQueries) {
      const int tile_size = std::min(kTileQueries, queries.size - first);
      const QueryList tile = queries.with_indices(queries.indices + first, tile_size);
      const Range seen = Range{tile.visible(0).first, tile.visible(tile.size - 1).end}.within_split(split);
      with_constant<kTileQueries>(tile.size, [&](auto size) { kernel_.template attend_tile<size.value>(tile, seen); });
    }
    return states;
  }

  void merge_splits(float* states, size_t split_stride) const {
    merge_and_write_output([&](int split) { return states + (split - positions_.first_split()) * split_stride; });
  }

 private:
  static size_t own_scratch_floats(const Attention& op, int num_queries) {
    const int num_floats = (1 + 2 * num_queries) * int(SoftmaxState::num_floats(op.head_dim)) + 3 * num_queries;
    return round_up(num_floats, kFloatsPerCacheLine);
  }

  // Calls visit(query, row, head) for each query.
  template <class Visit>
  INLINE void for_each_query(const Visit& visit) const {
    for (int row = block_.first_row, query = 0; query < num_queries_; ++row) {
      for (int head = first_head_; head < first_head_ + group_size_; ++head) visit(query++, row, head);
    }
  }

  // Returns one head of a row of [Q | K | V | gate]. `head` counts across all four parts.
  const float* qkv_head(int row, int head) const {
    const int heads_per_row = (1 + op_.gated) * num_heads_ + 2 * op_.kv_heads;
    return op_.qkv + (size_t(row) * heads_per_row + head) * head_dim_;
  }

  float* output_of(int row, int head) const { return op_.out + (size_t(row) * num_heads_ + head) * head_dim_; }

  void prefetch_head(const float* head) const {
    for (int d = 0; d < head_dim_; d += kFloatsPerCacheLine) __builtin_prefetch(head + d);
  }

  // Copies a query or key head to `out`, with the RMSNorm (if there is a `gain`), the scale and RoPE applied.
  void norm_and_rope(int row, int head, const float* gain, float scale, float* __restrict out) const {
    const float* x = qkv_head(row, head);
    if (gain) scale *= inverse_rms(x, head_dim_, op_.norm_eps);
    for (int d = 0; d < head_dim_; ++d) out[d] = gain ? x[d] * scale * gain[d] : x[d] * scale;
    apply_rope(out, op_.rope_table + size_t(row) * 2 * op_.rope_pairs, op_.rope_pairs, op_.interleaved);
  }

  void prefetch_queries() const {
    for_each_query([&](int, int row, int head) {
      prefetch_head(qkv_head(row, head));
      prefetch_head(output_of(row, head));
    });
  }

  void load_queries() const {
    for_each_query([&](int query, int row, int head) {
      norm_and_rope(row, head, op_.q_gain, op_.scale, head_buffer_);
      kernel_.set_query(query, head_buffer_);
    });
  }

  void write_kv(Range positions) const {
    const int key_head = num_heads_ + kv_head_, value_head = key_head + op_.kv_heads;
    auto row_at = [&](int position) { return block_.first_row + position - rows_->position; };
    for (int position = positions.first; position < positions.end; ++position) {
      prefetch_head(qkv_head(row_at(position), key_head));
      prefetch_head(qkv_head(row_at(position), value_head));
    }
    for (int position = positions.first; position < positions.end; ++position) {
      norm_and_rope(row_at(position), key_head, op_.k_gain, 1, head_buffer_);
      kernel_.write(position, head_buffer_, qkv_head(row_at(position), value_head));
    }
  }

  // Returns the queries that see some of a split. They are consecutive.
  Range queries_that_see(int split) const {
    const Range *begin = visible_, *end = visible_ + num_queries_;
    begin = std::partition_point(begin, end, [&](Range visible) { return visible.end_split() <= split; });
    end = std::partition_point(begin, end, [&](Range visible) { return visible.first_split() <= split; });
    return {int(begin - visible_), int(end - visible_)};
  }

  // Merges one split's states into merged_states_. A query's first split is copied.
  void merge_split(int split, float* states) const {
    const int head_dim = head_dim_;
    auto merged_of = [&](int query) -> SoftmaxState& { return SoftmaxState::at(merged_states_, head_dim, query); };
    auto state_of = [&](int query) -> SoftmaxState& { return SoftmaxState::at(states, head_dim, query); };
    Range queries = queries_that_see(split);
    for (; !queries.empty() && visible_[queries.end - 1].first_split() == split; --queries.end) {
      const int query = queries.end - 1;
      std::memcpy(&merged_of(query), &state_of(query), SoftmaxState::num_floats(head_dim) * sizeof(float));
    }
    for (int first = queries.first; first < queries.end; first += kLanes) {
      const int count = std::min(kLanes, queries.end - first);
      float factors[kLanes] = {};
      for (int i = 0; i < count; ++i) factors[i] = merged_of(first + i).max_score - state_of(first + i).max_score;
      store(factors, exp(-abs(load(factors))));
      for (int i = 0; i < count; ++i) merged_of(first + i).merge(state_of(first + i), factors[i], head_dim);
    }
  }

  // Merges states_of(split) for all splits in order, normalises, applies any output gate and writes the outputs.
  template <class StatesOf>
  void merge_and_write_output(const StatesOf& states_of) const {
    for (int split = positions_.first_split(); split < positions_.end_split(); ++split) {
      merge_split(split, states_of(split));
    }
    for_each_query([&](int query, int row, int head) {
      SoftmaxState& merged = SoftmaxState::at(merged_states_, head_dim_, query);
      const float* gate = op_.gated ? qkv_head(row, num_heads_ + 2 * op_.kv_heads + head) : nullptr;
      float* out = output_of(row, head);
      const float sink_weight = op_.sinks ? exp(splat(op_.sinks[head] - merged.max_score))[0] : 0;
      float inverse_sum = 1 / (merged.weight_sum + sink_weight);
      for (int d = 0, remaining = head_dim_; remaining > 0; d += kLanes, remaining -= kLanes) {
        Floats value = load(merged.weighted_values() + d) * inverse_sum;
        store(out + d, gate ? value * sigmoid(load(gate + d, remaining)) : value, remaining);
      }
    });
  }

  const Attention& op_;
  const int kv_head_;
  const QueryBlock block_;
  const RowPosition* const rows_;  // one for each token of the block
  const bool is_whole_chunk_;
  const int head_dim_;
  const int num_heads_;                // all query heads of this rank
  const int first_head_, group_size_;  // the query heads that read this KV head
  const int num_queries_;
  const Range positions_;     // those that any query sees
  float* const head_buffer_;  // one query or key, after norm_and_rope
  float* const split_states_;
  float* const merged_states_;
  Range* const visible_;  // for each query, the positions that it sees
  int* const query_indices_;
  Kernel kernel_;
  bool queries_loaded_ = false;
};

// The tasks of one KV head. All KV heads have the same ones.
struct AttentionPlan {
  static constexpr int kAllSplits = -1;
  struct Item {
    QueryBlock block;
    int split;        // or kAllSplits
    int state_index;  // where the softmax states of this split go, if it is a task of its own
  };

  // Neighbouring blocks of a sequence are joined, up to `max_joined_tokens`, while that leaves enough tasks.
  AttentionPlan(const Context& context, const Attention& op, int max_joined_tokens) {
    // Reading a position's key and value costs about as much as two tokens' products with them.
    auto work_of = [](QueryBlock block, Range seen) { return int64_t(block.num_tokens + 2) * (seen.end - seen.first); };
    int64_t total_work = 0;
    for (QueryBlock block : context.query_blocks) {
      total_work += op.kv_heads * work_of(block, visible_positions(context, op, block));
    }
    const int num_threads = context.threads.size();
    const int64_t max_work = num_threads == 1 ? total_work : total_work / (kMinTasksPerThread * num_threads);
    for (auto next = context.query_blocks.begin(), end = context.query_blocks.end(); next != end;) {
      QueryBlock block = *next++;
      for (; next != end && context.rows[next->first_row].chunk == context.rows[block.first_row].chunk; ++next) {
        const QueryBlock joined{block.first_row, block.num_tokens + next->num_tokens};
        if (joined.num_tokens > max_joined_tokens) break;
        if (work_of(joined, visible_positions(context, op, joined)) > max_work) break;
        block = joined;
      }
      max_tokens = std::max(max_tokens, block.num_tokens);
      if (!is_whole_chunk(context, block)) writes.push_back(block);
      const Range seen = visible_positions(context, op, block);
      if (work_of(block, seen) <= max_work || seen.end_split() - seen.first_split() == 1) {
        reads.push_back({block, kAllSplits, 0});
        continue;
      }
      merges.push_back({block, kAllSplits, num_states});
      max_split_tokens = std::max(max_split_tokens, block.num_tokens);
      for (int split = seen.first_split(); split < seen.end_split(); ++split) {
        reads.push_back({block, split, num_states++});
      }
    }
  }

  // The three parallel loops, in order.
  std::vector<QueryBlock> writes;  // the blocks whose keys and values other blocks read
  std::vector<Item> reads;
  std::vector<Item> merges;  // the blocks whose splits were separate tasks
  int num_states = 0;
  int max_tokens = 0, max_split_tokens = 0;  // in any block, and in any block of `merges`
};

template <class Kernel>
void run_attention(Context& context, const Attention& op) {
  using Task = AttentionTask<Kernel>;
  int max_group_size = 0;
  for (int k = 0; k < op.kv_heads; ++k) {
    max_group_size = std::max(max_group_size, op.group_starts[k + 1] - op.group_starts[k]);
  }
  const AttentionPlan plan(context, op, kMaxJoinedQueries / std::max(max_group_size, 1));
  const size_t split_stride = plan.max_split_tokens * max_group_size * SoftmaxState::num_floats(op.head_dim);
  context.reserve_thread_scratch(Task::scratch_bytes(op, plan.max_tokens * max_group_size));
  context.shared_scratch.reserve(size_t(op.kv_heads) * plan.num_states * split_stride * sizeof(float));
  auto states_of = [&](int kv_head, const AttentionPlan::Item& item) {
    return context.shared_scratch.as<float>() + (size_t(kv_head) * plan.num_states + item.state_index) * split_stride;
  };
  auto for_each_kv_head = [&](const auto& items, const auto& visit) {
    const int count = int(items.size());
    context.threads.parallel_for(op.kv_heads * count,
                                 [&](int index, int thread) { visit(index / count, items[index % count], thread); });
  };

  for_each_kv_head(plan.writes, [&](int kv_head, QueryBlock block, int thread) {
    Task(context, op, kv_head, block, thread).write_kv();
  });
  for_each_kv_head(plan.reads, [&](int kv_head, const AttentionPlan::Item& item, int thread) {
    Task task(context, op, kv_head, item.block, thread);
    if (item.split == AttentionPlan::kAllSplits) task.attend();
    else task.attend_split(item.split, states_of(kv_head, item));
  });
  for_each_kv_head(plan.merges, [&](int kv_head, const AttentionPlan::Item& item, int thread) {
    Task(context, op, kv_head, item.block, thread).merge_splits(states_of(kv_head, item), split_stride);
  });
}

}  // namespace

void run(Context& context, const RopeTable& op) {
  context.threads.parallel_for(int(context.rows.size()), [&](int row, int) {
    float* out = op.out + size_t(row) * 2 * op.rope_pairs;
    for (int i = 0; i < op.rope_pairs; ++i) {
      double angle = context.rows[row].position * op.frequencies[i];
      out[i] = float(std::cos(angle) * op.magnitude);
      out[op.rope_pairs + i] = float(std::sin(angle) * op.magnitude);
    }
  });
}

int32_t engine_attends_in_int8(const Attention* op) { return op->storage == INT16 && Int8Attention::supports(*op); }

void run(Context& context, const Attention& op) {
  if constexpr (kFastInt16Dot) {
    if (engine_attends_in_int8(&op)) return run_attention<Int8Attention>(context, op);
    if (op.storage == INT16) return run_attention<Int16Attention>(context, op);
  }
  with_cache_element_type(op.storage,
                          [&](auto element) { run_attention<FloatAttention<decltype(element)>>(context, op); });
}
