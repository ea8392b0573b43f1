// The attention kernel that multiplies in float32. attention_tile.h describes its interface.
//
// Layout. A page holds, for each KV head in turn:
//
//   keys    [head_dim][block_size]   transposed, so that a SIMD lane is a position
//   values  [block_size][head_dim]   so that a lane is a dimension
//
// A score is summed in dimension order, an output is summed in position order, and a position's lane is fixed. So a
// query's result does not depend on the other queries in its tile.
#pragma once

#include "attention_tile.h"

// `Element` is the cache's type.
template <class Element>
class FloatAttention {
 public:
  // The scratch holds scores_, key_buffer_ and queries_, in this order.
  static size_t scratch_bytes(const Attention& op, int num_queries) {
    return sizeof(float) * (kTileQueries * kScoreStride + key_buffer_floats(op) + num_queries * op.head_dim);
  }

  FloatAttention(const Attention& op, const int32_t* page_table, int kv_head, int /*num_queries*/, float* scratch)
      : op_(op),
        page_table_(page_table),
        kv_head_(kv_head),
        head_dim_(op.head_dim),
        scores_(scratch),
        key_buffer_(reinterpret_cast<Element*>(scores_ + kTileQueries * kScoreStride)),
        queries_(scores_ + kTileQueries * kScoreStride + key_buffer_floats(op)) {}

  void write(int position, const float* key, const float* value) const {
    const size_t head_dim = head_dim_, block_size = op_.block_size, slot = position % op_.block_size;
    Element* cached_keys = page_of(position);
    Element* cached_value = cached_keys + (block_size + slot) * head_dim;
    for (int d = 0; d < head_dim_; d += kLanes) {
      store(cached_value + d, load(value + d, head_dim_ - d), head_dim_ - d);
      store(key_buffer_ + d, load(key + d, head_dim_ - d));
    }
    const Element* converted_key = key_buffer_;
    for (size_t d = 0; d < head_dim; ++d) cached_keys[d * block_size + slot] = converted_key[d];
  }

  void preload(Range positions) const {
    const int block_size = op_.block_size;
    if (block_size > kSplitSize) return;
    const int first_page = positions.first / block_size;
    const int num_pages = divide_up(positions.end, block_size) - first_page;
    preload_blocks(num_pages, 2 * block_size * head_dim_ * sizeof(Element),
                   [&](int index) { return page_of((first_page + index) * block_size); });
  }

  void set_query(int index, const float* query) const { std::copy_n(query, head_dim_, queries_ + index * head_dim_); }

  void begin_split(Range positions) { split_ = positions; }

  // The tile's queries must be consecutive.
  template <int Queries>
  __attribute__((noinline)) void attend_tile(const QueryList& tile, Range positions) const {
    constexpr int kVectors = tile_vectors(Queries);
    const int aligned_first = positions.first / kLanes * kLanes;

    for (int position = aligned_first; position < positions.end; position += kVectors * kLanes) {
      // The tail uses half as many vectors, if that leaves enough accumulators to hide the latency of an FMA.
      constexpr int kTailVectors = Queries * kVectors > 16 ? kVectors / 2 : kVectors;
      auto kernel = positions.end - position > kTailVectors * kLanes
                        ? &FloatAttention::compute_scores<Queries, kVectors>
                        : &FloatAttention::compute_scores<Queries, kTailVectors>;
      (this->*kernel)(queries_ + tile.indices[0] * head_dim_, position, positions.end,
                      scores_ + (position - aligned_first));
    }

    for (int i = 0; i < Queries; ++i) {
      tile.state(i) = scores_to_weights(scores_ + i * kScoreStride, {aligned_first, positions.end}, tile.visible(i));
    }

    const float* weights = scores_ + (positions.first - aligned_first);
    int d = 0;
    for (; d + kVectors * kLanes <= head_dim_; d += kVectors * kLanes) {
      weigh_values<Queries, kVectors>(positions, weights, d, tile);
    }
    for (; d < head_dim_; d += kLanes) weigh_values<Queries, 1>(positions, weights, d, tile);
  }

 private:
  static int key_buffer_floats(const Attention& op) { return kMaxTileVectors * kLanes * round_up(op.head_dim, kLanes); }

  // Returns this KV head's part of the page that holds `position`.
  Element* page_of(int position) const {
    size_t page = page_table_[position / op_.block_size];
    return static_cast<Element*>(op_.cache) + (page * op_.kv_heads + kv_head_) * 2 * op_.block_size * head_dim_;
  }

  // Returns the keys of kLanes positions. If pages do not hold whole vectors, the keys are gathered into `buffer`.
  const Element* keys_at(int position, int end, Element* buffer) const {
    if (op_.block_size % kLanes == 0) return page_of(position) + position % op_.block_size;
    for (int lane = 0; lane < kLanes; ++lane) {
      int source = std::clamp(position + lane, split_.first, end - 1);  // pages before the window may be freed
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
      for_each_accumulator<Queries, Vectors>([&](int i, int j) __attribute__((always_inline)) {
        sums[i][j] = fma(load(keys[j] + d * key_stride), splat(queries[i * head_dim]), sums[i][j]);
      });
    }
    UNROLL for (int i = 0; i < Queries; ++i) {
      UNROLL for (int j = 0; j < Vectors; ++j) store(scores + i * kScoreStride + j * kLanes, sums[i][j]);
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
      store(scores + i, weights);
      lane_sum += weights;
    }
    return {max_score, reduce_sum(lane_sum)};
  }

  // Computes Vectors * kLanes dimensions of each query's weighted sum of values, starting at dimension `d`.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void weigh_values(Range positions, const float* weights, int d,
                                              const QueryList& tile) const {
    const int valid_lanes = Vectors == 1 ? head_dim_ - d : kLanes;
    const int block_size = op_.block_size;
    const size_t head_dim = head_dim_;
    Floats sums[Queries][Vectors] = {};
    // Each iteration takes the `length` positions up to the end of a page.
    for (int position = positions.first, length; position < positions.end; position += length) {
      const Element* values = page_of(position) + (block_size + position % block_size) * head_dim + d;
      length = std::min(positions.end - position, block_size - position % block_size);
      const float* end = weights + length;
      _Pragma("GCC unroll 2") for (; weights < end; ++weights, values += head_dim) {
        for_each_accumulator<Queries, Vectors>([&](int i, int j) __attribute__((always_inline)) {
          sums[i][j] = fma(load(values + j * kLanes, valid_lanes), splat(weights[i * kScoreStride]), sums[i][j]);
        });
      }
    }
    UNROLL for (int i = 0; i < Queries; ++i) {
      float* out = tile.state(i).weighted_values() + d;
      UNROLL for (int j = 0; j < Vectors; ++j) store(out + j * kLanes, sums[i][j]);
    }
  }

  const Attention& op_;
  const int32_t* const page_table_;
  const int kv_head_;
  const int head_dim_;
  float* const scores_;        // [kTileQueries][kScoreStride]; the softmax weights overwrite them in place
  Element* const key_buffer_;  // keys that are being converted or gathered
  float* const queries_;       // [query][head_dim_]
  Range split_ = {};
};
