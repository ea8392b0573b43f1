// Paged attention, fused with the QK norm, RoPE and the KV cache write.
//
// Layout. A page holds, for each KV head in turn:
//
//   keys    [head_dim][block_size]   transposed, so that a SIMD lane is a position
//   values  [block_size][head_dim]   so that a lane is a dimension
//
// Loops. A query is one query head of one token.
//
//   for each KV head and query block (consecutive tokens of a sequence)    one task
//     for each KV split of kSplitSize positions                            one task each, if tasks are few
//       for each tile of up to kTileQueries queries                        the tile shares one read of K and V
//         scores = Q K;  weights = exp(scores - max);  weighted values = weights V
//     merge the splits' softmax states in order, as in flash-decoding, and divide by the sum of the weights
//
// Batch invariance. Keys and values are always read back from the cache, a score is summed in dimension order, an
// output is summed in position order, and a position's lane and split are fixed. So a query's result does not depend on
// the other queries in its tile, on how its sequence was chunked, or on which thread computes a split.
#include "context.h"

namespace {

// These two follow from the register count: a tile's accumulators and operands must all stay in registers.
constexpr int kTileQueries = 6;
constexpr int kMaxTileVectors = 4;
// Estimated from cache sizes: a split's scores stay in L1, and its keys and values in L2. It affects rounding.
constexpr int kSplitSize = 256;
// Floats between two queries' scores. The padding takes the vectors that overhang a split.
constexpr int kScoreStride = kSplitSize + (kMaxTileVectors + 1) * kLanes;
// With fewer tasks than this for each thread, KV splits become tasks too. It is an estimate that trades load balance
// against a second parallel loop.
constexpr int kMinTasksPerThread = 8;

// Returns how many vectors of positions, or of dimensions, each query of a tile accumulates at once.
constexpr int tile_vectors(int num_queries) { return kRegisters == 32 || num_queries <= 3 ? kMaxTileVectors : 2; }

// A half-open range of positions.
struct Range {
  int first, end;

  bool empty() const { return first >= end; }
  Range within_split(int split) const {
    return {std::max(first, split * kSplitSize), std::min(end, (split + 1) * kSplitSize)};
  }
};

// The online softmax state of one query over some positions. The weighted sum of values follows it in memory.
struct alignas(Floats) SoftmaxState {
  float max_score;
  float weight_sum;  // the sum of exp(score - max_score)

  // Returns the size of a state together with its weighted values.
  static size_t num_floats(int head_dim) { return round_up(head_dim, kLanes) + sizeof(SoftmaxState) / sizeof(float); }
  static SoftmaxState& at(float* states, int head_dim, size_t index) {
    return *reinterpret_cast<SoftmaxState*>(states + index * num_floats(head_dim));
  }
  float* weighted_values() { return reinterpret_cast<float*>(this + 1); }

  void merge(SoftmaxState& next, int head_dim) {
    const float new_max = std::max(max_score, next.max_score);
    const Floats rescale = exp(Floats{max_score, next.max_score} - new_max);
    *this = {new_max, weight_sum * rescale[0] + next.weight_sum * rescale[1]};
    for (int d = 0; d < head_dim; d += kLanes) {
      store(weighted_values() + d,
            load(weighted_values() + d) * rescale[0] + load(next.weighted_values() + d) * rescale[1]);
    }
  }
};

// A "dot" policy says in which precision vectors are multiplied by broadcast scalars:
//
//   kTerms           the number of products that one instruction adds to a lane
//   round_for_cache  rounds a value before it is written to the cache
//   operand          builds the vector operand from load_term(0) to load_term(kTerms - 1)
//   multiply_add     returns sum + operand . scalars
struct FloatDot {
  using Scalar = float;
  static constexpr int kTerms = 1;

  static INLINE Floats round_for_cache(Floats v) { return v; }
  template <class LoadTerm>
  static INLINE Floats operand(const LoadTerm& load_term) {
    return load_term(0);
  }
  static INLINE Floats multiply_add(Floats sum, Floats operand, const float* scalars) {
    return fma(operand, splat(*scalars), sum);
  }
};

#if defined(SIMD_DOT_BFLOAT16)
// This is for values only, because rounding scores to bfloat16 shows in the logprobs. Values are rounded when they are
// cached, so that a read only has to truncate them.
struct BFloat16Dot {
  using Scalar = BFloat16;
  static constexpr int kTerms = 2;

  static INLINE Floats round_for_cache(Floats v) { return Floats(bfloat16_bits(v) << 16); }
  template <class LoadTerm>
  static INLINE Words operand(const LoadTerm& load_term) {
    return pack_bfloat16_pairs(load_term(0), load_term(1));
  }
  static INLINE Floats multiply_add(Floats sum, Words operand, const BFloat16* scalars) {
    return dot_bfloat16(sum, operand, splat_word(scalars));
  }
};
#endif

// The attention of one query block over one KV head, on one thread. `Element` is the cache's type.
// Queries are numbered token by token, and within a token by query head.
template <class Element, class ValueDot>
class AttentionTask {
  using Weight = typename ValueDot::Scalar;
  static constexpr int kTerms = ValueDot::kTerms;
  // The softmax weights overwrite the scores in place.
  static constexpr size_t kWeightStride = kScoreStride * sizeof(float) / sizeof(Weight);

 public:
  static int max_queries(const Context& context, const Attention& op) {
    int max_tokens = 0, max_group_size = 0;
    for (QueryBlock block : context.query_blocks) max_tokens = std::max(max_tokens, block.num_tokens);
    for (int k = 0; k < op.kv_heads; ++k) {
      max_group_size = std::max(max_group_size, op.group_starts[k + 1] - op.group_starts[k]);
    }
    return max_tokens * max_group_size;
  }

  // The scratch holds scores_, key_buffer_, queries_, split_states_ and merged_states_, in this order.
  static size_t scratch_bytes(int num_queries, int head_dim) {
    const int num_head_vectors = kMaxTileVectors * kLanes + 3 * num_queries;
    return sizeof(float) * (kTileQueries * kScoreStride + num_head_vectors * SoftmaxState::num_floats(head_dim));
  }

  AttentionTask(const Context& context, const Attention& op, int kv_head, QueryBlock block, int thread)
      : op_(op),
        kv_head_(kv_head),
        block_(block),
        first_row_(context.rows[block.first_row]),
        page_table_(context.page_table(first_row_.chunk, op.cache_group)),
        head_dim_(op.head_dim),
        num_heads_(op.group_starts[op.kv_heads]),
        first_head_(op.group_starts[kv_head]),
        group_size_(op.group_starts[kv_head + 1] - first_head_),
        num_queries_(block.num_tokens * group_size_),
        visible_{visible_to(0).first, visible_to(num_queries_ - 1).end},
        scores_(context.thread_scratch[thread].as<float>()),
        key_buffer_(reinterpret_cast<Element*>(scores_ + kTileQueries * kScoreStride)),
        queries_(scores_ + kTileQueries * kScoreStride + kMaxTileVectors * kLanes * round_up(head_dim_, kLanes)),
        split_states_(queries_ + num_queries_ * SoftmaxState::num_floats(head_dim_)),
        merged_states_(split_states_ + num_queries_ * SoftmaxState::num_floats(head_dim_)) {}

  // Writes the keys and values of the block's tokens to the cache.
  void write_kv() const { write_kv({first_row_.position, first_row_.position + block_.num_tokens}); }

  // Computes the outputs. With `writes_kv` it also does the work of write_kv, which is only safe if the block is its
  // sequence's whole chunk, so that no other task reads what this one writes.
  void attend(bool writes_kv) const {
    merge_and_write_output([&](int split) { return attend_split(split, writes_kv, split_states_); });
  }

  // These two do the work of attend(true) in separate tasks: first each split, and then the merge.
  void attend_one_split(int split, float* states) const { attend_split(split, true, states); }
  void merge_splits(float* states, size_t split_stride) const {
    merge_and_write_output([&](int split) { return states + split * split_stride; });
  }

 private:
  int row_of(int query) const { return block_.first_row + query / group_size_; }
  int head_of(int query) const { return first_head_ + query % group_size_; }

  // Returns the positions that the causal mask and the sliding window let a query see.
  Range visible_to(int query) const {
    if (op_.bidirectional) return {0, first_row_.chunk->stop};
    int end = first_row_.position + query / group_size_ + 1;
    return {std::max(end - op_.window, 0), end};
  }

  // Returns this KV head's part of the page that holds `position`.
  Element* page_of(int position) const {
    size_t page = page_table_[position / op_.block_size];
    return static_cast<Element*>(op_.cache) + (page * op_.kv_heads + kv_head_) * 2 * op_.block_size * head_dim_;
  }

  // Returns one head of a row of [Q | K | V | gate]. `head` counts across all four parts.
  const float* qkv_head(int row, int head) const {
    const int heads_per_row = (1 + op_.gated) * num_heads_ + 2 * op_.kv_heads;
    return op_.qkv + (size_t(row) * heads_per_row + head) * head_dim_;
  }

  float* output_of(int query) const {
    return op_.out + (size_t(row_of(query)) * num_heads_ + head_of(query)) * head_dim_;
  }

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

  void write_kv(Range positions) const {
    for (int position = positions.first; position < positions.end; ++position) {
      const float* key = qkv_head(block_.first_row + position - first_row_.position, num_heads_ + kv_head_);
      prefetch_head(key);
      prefetch_head(key + op_.kv_heads * head_dim_);  // the value
    }
    for (int position = positions.first; position < positions.end; ++position) {
      const int row = block_.first_row + position - first_row_.position;
      const int slot = position % op_.block_size;
      Element* cached_keys = page_of(position);
      Element* cached_value = cached_keys + (op_.block_size + slot) * head_dim_;
      float* key = split_states_;  // which is free until the split's scores are computed
      norm_and_rope(row, num_heads_ + kv_head_, op_.k_gain, 1, key);
      const float* value = qkv_head(row, num_heads_ + op_.kv_heads + kv_head_);
      for (int d = 0; d < head_dim_; d += kLanes) {
        store(cached_value + d, ValueDot::round_for_cache(load(value + d, head_dim_ - d)), head_dim_ - d);
        store(key_buffer_ + d, load(key + d, head_dim_ - d));
      }
      const Element* converted_key = key_buffer_;
      const size_t head_dim = head_dim_, block_size = op_.block_size;
      for (size_t d = 0; d < head_dim; ++d) cached_keys[d * block_size + slot] = converted_key[d];
    }
  }

  // Brings pages into the CPU's cache by reading one byte of each line, from several pages at a time. Sequential reads
  // start the hardware prefetcher, which is faster than prefetch instructions inside the inner loops.
  void preload_pages(Range positions) const {
    constexpr int kStreams = 4;  // as for the weights in linear.cpp
    const int block_size = op_.block_size;
    const int first_page = positions.first / block_size;
    const int num_pages = divide_up(positions.end, block_size) - first_page;
    const int pages_per_stream = divide_up(num_pages, kStreams);
    const size_t page_bytes = 2 * block_size * head_dim_ * sizeof(Element);
    for (int i = 0; i < pages_per_stream; ++i) {
      const volatile char* streams[kStreams];
      UNROLL for (int s = 0; s < kStreams; ++s) {
        const int page = first_page + std::min(i + s * pages_per_stream, num_pages - 1);
        streams[s] = reinterpret_cast<char*>(page_of(page * block_size));
      }
      for (size_t offset = 0; offset < page_bytes; offset += 64) {
        UNROLL for (int s = 0; s < kStreams; ++s) [[maybe_unused]] char byte = streams[s][offset];
      }
    }
  }

  // Merges states_of(split) for all splits in order, normalises, applies any output gate and writes the outputs.
  template <class StatesOf>
  void merge_and_write_output(const StatesOf& states_of) const {
    for (int split = visible_.first / kSplitSize; split * kSplitSize < visible_.end; ++split) {
      float* states = states_of(split);
      for (int query = 0; query < num_queries_; ++query) {
        const Range visible = visible_to(query);
        SoftmaxState& merged = SoftmaxState::at(merged_states_, head_dim_, query);
        SoftmaxState& state = SoftmaxState::at(states, head_dim_, query);
        if (visible.first / kSplitSize == split) {
          std::memcpy(&merged, &state, SoftmaxState::num_floats(head_dim_) * sizeof(float));
        } else if (!visible.within_split(split).empty()) {
          merged.merge(state, head_dim_);
        }
      }
    }
    for (int query = 0; query < num_queries_; ++query) {
      SoftmaxState& merged = SoftmaxState::at(merged_states_, head_dim_, query);
      const float* gate = op_.gated ? qkv_head(row_of(query), num_heads_ + 2 * op_.kv_heads + head_of(query)) : nullptr;
      float* out = output_of(query);
      const float sink_weight = op_.sinks ? exp(splat(op_.sinks[head_of(query)] - merged.max_score))[0] : 0;
      float inverse_sum = 1 / (merged.weight_sum + sink_weight);
      for (int d = 0, remaining = head_dim_; remaining > 0; d += kLanes, remaining -= kLanes) {
        Floats value = load(merged.weighted_values() + d) * inverse_sum;
        store(out + d, gate ? value * sigmoid(load(gate + d, remaining)) : value, remaining);
      }
    }
  }

  // Computes every query's softmax state over one split into `states`, and returns `states`.
  float* attend_split(int split, bool writes_kv, float* states) const {
    const Range positions = visible_.within_split(split);
    if (positions.empty()) return states;
    for (int query = 0; !queries_loaded_ && query < num_queries_; ++query) {
      prefetch_head(qkv_head(row_of(query), head_of(query)));
      prefetch_head(output_of(query));
    }
    if (writes_kv) {  // then no other task has just read these pages, so they are not in the CPU's cache
      if (op_.block_size <= kSplitSize) preload_pages(positions);
      write_kv({std::max(positions.first, first_row_.position), positions.end});
    }
    if (!std::exchange(queries_loaded_, true)) {
      for (int query = 0; query < num_queries_; ++query) {
        norm_and_rope(row_of(query), head_of(query), op_.q_gain, op_.scale, queries_ + query * head_dim_);
      }
    }
    for (int first = 0; first < num_queries_; first += kTileQueries) {
      with_constant<kTileQueries>(std::min(kTileQueries, num_queries_ - first), [&](auto tile_size) {
        attend_tile<tile_size.value>(first, split, states + first * SoftmaxState::num_floats(head_dim_));
      });
    }
    return states;
  }

  template <int Queries>
  __attribute__((noinline)) void attend_tile(int first_query, int split, float* states) const {
    constexpr int kVectors = tile_vectors(Queries);
    const Range positions =
        Range{visible_to(first_query).first, visible_to(first_query + Queries - 1).end}.within_split(split);
    if (positions.empty()) return;
    const int aligned_first = positions.first / kLanes * kLanes;

    for (int position = aligned_first; position < positions.end; position += kVectors * kLanes) {
      // The tail uses half as many vectors, if that leaves enough accumulators to hide the latency of an FMA.
      constexpr int kTailVectors = Queries * kVectors > 16 ? kVectors / 2 : kVectors;
      auto kernel = positions.end - position > kTailVectors * kLanes
                        ? &AttentionTask::compute_scores<Queries, kVectors>
                        : &AttentionTask::compute_scores<Queries, kTailVectors>;
      (this->*kernel)(queries_ + first_query * head_dim_, position, positions.end,
                      scores_ + (position - aligned_first));
    }

    for (int i = 0; i < Queries; ++i) {
      SoftmaxState::at(states, head_dim_, i) =
          scores_to_weights(scores_ + i * kScoreStride, {aligned_first, positions.end}, visible_to(first_query + i));
    }

    const Weight* weights = reinterpret_cast<Weight*>(scores_) + (positions.first / kTerms * kTerms - aligned_first);
    int d = 0;
    for (; d + kVectors * kLanes <= head_dim_; d += kVectors * kLanes) {
      weigh_values<Queries, kVectors>(positions, weights, d, states);
    }
    for (; d < head_dim_; d += kLanes) weigh_values<Queries, 1>(positions, weights, d, states);
  }

  // Returns the keys of kLanes positions. If pages do not hold whole vectors, the keys are gathered into `buffer`.
  const Element* keys_at(int position, int end, Element* buffer) const {
    if (op_.block_size % kLanes == 0) return page_of(position) + position % op_.block_size;
    for (int lane = 0; lane < kLanes; ++lane) {
      int source = std::clamp(position + lane, visible_.first, end - 1);  // pages before the window may be freed
      const Element* key = page_of(source) + source % op_.block_size;
      for (int d = 0; d < head_dim_; ++d) buffer[d * kLanes + lane] = key[d * op_.block_size];
    }
    return buffer;
  }

  // Computes the tile's scores for Vectors * kLanes positions. A vector that lies past `end` repeats the last one.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void compute_scores(const float* queries, int position, int end, float* scores) const {
    const int last_vector = (end - 1) / kLanes * kLanes;
    const size_t head_dim = head_dim_;
    const size_t key_stride = op_.block_size % kLanes ? kLanes : op_.block_size;
    const Element* keys[Vectors];
    UNROLL for (int j = 0; j < Vectors; ++j) {
      keys[j] = keys_at(std::min(position + j * kLanes, last_vector), end, key_buffer_ + j * kLanes * head_dim);
    }
    Floats sums[Queries][Vectors] = {};
    _Pragma("GCC unroll 2") for (size_t d = 0; d < head_dim; ++d, ++queries) {
      add_outer_product<FloatDot>(sums, [&](int j, int) { return load(keys[j] + d * key_stride); }, queries, head_dim);
    }
    UNROLL for (int i = 0; i < Queries; ++i) {
      UNROLL for (int j = 0; j < Vectors; ++j) store(scores + i * kScoreStride + j * kLanes, sums[i][j]);
    }
  }

  // sums[i][j] += scalars[i * stride + term] * load_vector(j, term), for each of Dot's terms.
  // The shorter side is the inner loop, so that its operands stay in registers.
  template <class Dot, int Queries, int Vectors, class LoadVector, class Scalar>
  static INLINE void add_outer_product(Floats (&sums)[Queries][Vectors], LoadVector load_vector, const Scalar* scalars,
                                       size_t stride) {
    UNROLL for (int n = 0; n < Queries * Vectors; ++n) {
      int i = Queries < Vectors ? n % Queries : n / Vectors;
      int j = Queries < Vectors ? n / Queries : n % Vectors;
      auto operand = Dot::operand([&](int term) { return load_vector(j, term); });
      sums[i][j] = Dot::multiply_add(sums[i][j], operand, scalars + i * stride);
    }
  }

  // Replaces one query's scores at `positions` by exp(score - max), or by 0 where a position is not `visible`.
  static SoftmaxState scores_to_weights(float* scores, Range positions, Range visible) {
    Floats lane_max = splat(-kInfinity), lane_sum = {};
    for (int i = 0; i < positions.end - positions.first; i += kLanes) {
      Floats masked = load(scores + i);
      if (positions.first + i < visible.first || positions.first + i + kLanes > visible.end) {
        Ints lane_positions = lane_indices() + (positions.first + i);
        masked = lane_positions >= visible.first ? masked : splat(-kInfinity);
        masked = lane_positions < visible.end ? masked : splat(-kInfinity);
        store(scores + i, masked);
      }
      lane_max = max(masked, lane_max);
    }
    float max_score = reduce_max(lane_max);
    for (int i = 0; i < positions.end - positions.first; i += kLanes) {
      Floats weights = exp(load(scores + i) - max_score);
      store_dot_operand(reinterpret_cast<Weight*>(scores) + i, weights);
      lane_sum += weights;
    }
    return {max_score, reduce_sum(lane_sum)};
  }

  // Computes Vectors * kLanes dimensions of each query's weighted sum of values, starting at dimension `d`.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void weigh_values(Range positions, const Weight* weights, int d, float* states) const {
    const int valid_lanes = Vectors == 1 ? head_dim_ - d : kLanes;
    const int block_size = op_.block_size;
    const size_t head_dim = head_dim_;
    Floats sums[Queries][Vectors] = {};
    auto value_at = [&](int position) {
      return page_of(position) + (block_size + position % block_size) * head_dim + d;
    };
    // Adds kTerms positions, whose values lie `term_stride` apart.
    auto add_terms = [&](const Element* values, ptrdiff_t term_stride) __attribute__((always_inline)) {
      auto load_vector = [&](int j, int term) { return load(values + term * term_stride + j * kLanes, valid_lanes); };
      add_outer_product<ValueDot>(sums, load_vector, weights, kWeightStride);
      weights += kTerms;
    };
    // Each iteration takes the `length` positions up to the end of a page.
    for (int position = positions.first / kTerms * kTerms, length; position < positions.end; position += length) {
      const Element* values = value_at(std::max(position, positions.first));
      length = std::min(positions.end - position, block_size - position % block_size) / kTerms * kTerms;
      if (kTerms == 1 || (length > 0 && position >= positions.first)) {
        const Weight* end = weights + length;
        _Pragma("GCC unroll 2") for (; weights < end; values += kTerms * head_dim) add_terms(values, head_dim);
      } else {
        // This pair of positions spans two pages, or half of it is outside the range. That half has a weight of 0 but
        // may have no value, so the other half's value is read twice.
        add_terms(values, value_at(std::min(position + 1, positions.end - 1)) - values);
        length = kTerms;
      }
    }
    UNROLL for (int i = 0; i < Queries; ++i) {
      UNROLL for (int j = 0; j < Vectors; ++j) {
        store(SoftmaxState::at(states, head_dim_, i).weighted_values() + d + j * kLanes, sums[i][j]);
      }
    }
  }

  const Attention& op_;
  const int kv_head_;
  const QueryBlock block_;
  const RowPosition first_row_;
  const int32_t* const page_table_;
  const int head_dim_;
  const int num_heads_;                // all query heads of this rank
  const int first_head_, group_size_;  // the query heads that read this KV head
  const int num_queries_;
  const Range visible_;        // the positions that any query sees
  float* const scores_;        // [kTileQueries][kScoreStride]
  Element* const key_buffer_;  // keys that are being converted or gathered
  float* const queries_;       // [num_queries_][head_dim_], after norm_and_rope
  float* const split_states_;
  float* const merged_states_;
  mutable bool queries_loaded_ = false;
};

template <class Task>
void run_attention(Context& context, const Attention& op) {
  const int max_queries = Task::max_queries(context, op);
  const int num_blocks = int(context.query_blocks.size());
  const int num_tasks = op.kv_heads * num_blocks;
  const int num_splits = divide_up(context.max_sequence_length, kSplitSize);
  const int num_threads = context.threads.size();
  context.reserve_thread_scratch(Task::scratch_bytes(max_queries, op.head_dim));
  auto task = [&](int index, int thread) {
    return Task(context, op, index / num_blocks, context.query_blocks[index % num_blocks], thread);
  };
  if (num_blocks > context.step.chunk_count) {
    // Prefill: a block reads the KV of the earlier blocks of its chunk, so all writes must come first.
    context.threads.parallel_for(num_tasks, [&](int index, int thread) { task(index, thread).write_kv(); });
    context.threads.parallel_for(num_tasks, [&](int index, int thread) { task(index, thread).attend(false); });
  } else if (num_threads == 1 || num_splits == 1 || num_tasks >= kMinTasksPerThread * num_threads) {
    context.threads.parallel_for(num_tasks, [&](int index, int thread) { task(index, thread).attend(true); });
  } else {
    // Split-KV decode: there are too few tasks to keep the threads equally busy.
    const size_t split_stride = max_queries * SoftmaxState::num_floats(op.head_dim);
    context.shared_scratch.reserve(size_t(num_tasks) * num_splits * split_stride * sizeof(float));
    float* states = context.shared_scratch.as<float>();
    context.threads.parallel_for(num_tasks * num_splits, [&](int index, int thread) {
      task(index / num_splits, thread).attend_one_split(index % num_splits, states + index * split_stride);
    });
    context.threads.parallel_for(num_tasks, [&](int index, int thread) {
      task(index, thread).merge_splits(states + size_t(index) * num_splits * split_stride, split_stride);
    });
  }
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

void run(Context& context, const Attention& op) {
#if defined(SIMD_DOT_BFLOAT16)
  if constexpr (!kXeon) {
    if (op.allow_bfloat16_values && op.storage == FLOAT16) {
      return run_attention<AttentionTask<Float16, BFloat16Dot>>(context, op);
    }
  }
#endif
  with_cache_element_type(op.storage, [&](auto element) {
    run_attention<AttentionTask<decltype(element), FloatDot>>(context, op);
  });
}
