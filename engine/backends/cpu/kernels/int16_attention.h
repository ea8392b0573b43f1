// The attention kernel that multiplies in int16, which x86 does up to twice as fast as float32. attention_tile.h
// describes its interface, and int16_cache.h the layout of its cache.
//
// A query is rounded to int16 with one scale. So are its softmax weights over a split, after each has been multiplied
// by its value's scale. Both products are then exact integers, so a query's result does not depend on its tile.
//
// Overflow. A cached code is below 2^kCodeBits, so a sum fits in 32 bits if the magnitudes of the other side's codes
// add up to at most 2^(31 - kCodeBits). The scales are chosen to keep that limit.
#pragma once

#include "attention_tile.h"
#include "int16_cache.h"

constexpr int kGroupsPerSplit = kSplitSize / kGroupSlots;
constexpr float kLog2E = 1.44269504f;

// Where the positions of one KV split lie, and their scales as floats.
struct Int16Split {
  float key_scales[kScoreStride], value_scales[kSplitSize];
  SlotGroup groups[kGroupsPerSplit];
};

class Int16Attention {
  struct alignas(64) Buffers {
    float scores[kTileQueries][kScoreStride];
    int16_t weights[kTileQueries][kSplitSize];
    Int16Split split;
  };

 public:
  // The scratch holds buffers_, gathered_groups_ and queries_, in this order.
  static size_t scratch_bytes(const Attention& op, int num_queries) {
    return sizeof(Buffers) + gathered_bytes(op) + num_queries * query_bytes(op.head_dim);
  }

  Int16Attention(const Attention& op, const int32_t* page_table, int kv_head, int /*num_queries*/, float* scratch)
      : op_(op),
        page_table_(page_table),
        kv_head_(kv_head),
        head_dim_(op.head_dim),
        buffers_(*reinterpret_cast<Buffers*>(scratch)),
        gathered_groups_(reinterpret_cast<char*>(&buffers_ + 1)),
        queries_(gathered_groups_ + gathered_bytes(op)) {}

  void write(int position, const float* key, const float* value) const {
    const size_t slot = slot_of(position);
    SlotGroup::of(op_, kv_head_, slot).encode(slot % kGroupSlots, key, value, head_dim_);
  }

  void preload(Range positions) const {
    if (!pages_hold_whole_groups(op_)) return;
    const int first_group = positions.first / kGroupSlots;
    preload_blocks(divide_up(positions.end, kGroupSlots) - first_group, SlotGroup::bytes(head_dim_),
                   [&](int index) { return group_at((first_group + index) * kGroupSlots); });
  }

  void set_query(int index, const float* query) const {
    Floats lane_absmax = {}, lane_magnitudes = {};
    for (int d = 0; d < head_dim_; d += kLanes) {
      lane_absmax = max(abs(load(query + d)), lane_absmax);
      lane_magnitudes += abs(load(query + d));
    }
    const float scale = choose_scale(reduce_max(lane_absmax), reduce_sum(lane_magnitudes), head_dim_);
    query_scale(index) = scale;
    for (int d = 0; d < head_dim_; d += kLanes) {
      store(query_codes(index) + d, round_to_ints(load(query + d) * (1 / scale)));
    }
  }

  // Finds the split's groups, and converts their scales to float.
  void begin_split(Range positions) {
    split_start_ = positions.first / kSplitSize * kSplitSize;
    for (int first = positions.first / kGroupSlots * kGroupSlots; first < positions.end; first += kGroupSlots) {
      const int offset = first - split_start_;
      const Range written{std::max(first, positions.first), std::min(first + kGroupSlots, positions.end)};
      const SlotGroup group =
          pages_hold_whole_groups(op_) ? SlotGroup::of(op_, kv_head_, slot_of(first)) : gather_group(written);
      buffers_.split.groups[offset / kGroupSlots] = group;
      UNROLL for (int i = 0; i < kGroupSlots; i += kLanes) {
        // Any other slot holds arbitrary bits. Its weight is 0, but its scale could be NaN.
        const Ints lane_positions = lane_indices() + (first + i);
        const Ints is_written = (lane_positions >= written.first) & (lane_positions < written.end);
        store(buffers_.split.key_scales + offset + i, is_written ? load(group.key_scales() + i) : Floats{});
        store(buffers_.split.value_scales + offset + i, is_written ? load(group.value_scales() + i) : Floats{});
      }
    }
  }

  template <int Queries>
  __attribute__((noinline)) void attend_tile(const QueryList& tile, Range positions) const {
    constexpr int kVectors = tile_vectors(Queries);
    // The tile's positions, counted from the start of the split and widened to whole groups.
    const Range offsets{(positions.first - split_start_) / kGroupSlots * kGroupSlots,
                        round_up(positions.end - split_start_, kGroupSlots)};
    compute_scores<Queries, kVectors>(tile, offsets);

    float weight_scales[Queries];
    scores_to_weights(tile, offsets, weight_scales);

    int d = 0;
    for (; d + kVectors * kLanes <= head_dim_; d += kVectors * kLanes) {
      weigh_values<Queries, kVectors>(tile, offsets, weight_scales, d);
    }
    constexpr int kTailVectors = kGroupSlots / kLanes;  // head_dim is a multiple of kGroupSlots
    for (; d < head_dim_; d += kGroupSlots) weigh_values<Queries, kTailVectors>(tile, offsets, weight_scales, d);
  }

 protected:
  // Returns the start of the cached group that holds a position.
  const char* group_at(int position) const {
    return reinterpret_cast<const char*>(SlotGroup::of(op_, kv_head_, slot_of(position)).key_scales());
  }

  const Int16Split& current_split() const { return buffers_.split; }

 private:
  static bool pages_hold_whole_groups(const Attention& op) { return op.block_size % kGroupSlots == 0; }
  static size_t gathered_bytes(const Attention& op) {
    return pages_hold_whole_groups(op) ? 0 : kGroupsPerSplit * SlotGroup::bytes(op.head_dim);
  }

  // A query is stored as its scale, and then its codes.
  static size_t query_bytes(int head_dim) { return sizeof(float) + head_dim * sizeof(int16_t); }
  float& query_scale(int index) const { return *reinterpret_cast<float*>(queries_ + index * query_bytes(head_dim_)); }
  int16_t* query_codes(int index) const { return reinterpret_cast<int16_t*>(&query_scale(index) + 1); }

  size_t slot_of(int position) const { return ::slot_of(op_, page_table_, position); }

  // Returns the smallest scale with which `count` numbers fit in int16, and their codes keep the overflow limit.
  static INLINE float choose_scale(float absmax, float sum_of_magnitudes, int count) {
    const float max_code_sum = float((1 << (31 - kCodeBits)) - count);  // rounding adds less than 1 to each code
    return std::max(sum_of_magnitudes * (1 / max_code_sum), std::max(absmax * (1.f / INT16_MAX), 1e-30f));
  }

  // Copies positions that belong in one group, but lie in several pages, to the scratch.
  SlotGroup gather_group(Range positions) const {
    const int index = (positions.first - split_start_) / kGroupSlots;
    const SlotGroup group(gathered_groups_ + index * SlotGroup::bytes(head_dim_));
    for (int position = positions.first; position < positions.end; ++position) {
      const size_t slot = slot_of(position);
      group.copy(position % kGroupSlots, SlotGroup::of(op_, kv_head_, slot), slot % kGroupSlots, head_dim_);
    }
    return group;
  }

  static constexpr auto kDot = [](Ints sum, Words a, Words b) { return dot_int16(sum, a, b); };

  // Computes the scores, apart from each query's scale. A vector that lies past the end repeats the last one.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void compute_scores(const QueryList& tile, Range offsets) const {
    Buffers& buffers = buffers_;
    const int16_t* queries[Queries];
    UNROLL for (int i = 0; i < Queries; ++i) queries[i] = query_codes(tile.indices[i]);
    const size_t num_pairs = head_dim_ / 2;
    for (int first = offsets.first; first < offsets.end; first += Vectors * kLanes) {
      const int16_t* keys[Vectors];
      UNROLL for (int j = 0; j < Vectors; ++j) {
        const int group_offset = std::min(first + j * kLanes / kGroupSlots * kGroupSlots, offsets.end - kGroupSlots);
        keys[j] = buffers.split.groups[unsigned(group_offset) / kGroupSlots].keys() + 2 * (j * kLanes % kGroupSlots);
      }
      Ints sums[Queries][Vectors] = {};
      for (size_t first_pair = 0; first_pair < num_pairs; first_pair += kGroupSlots / 2) {
        UNROLL for (size_t step = 0; step < kGroupSlots / 2; ++step) {
          const size_t pair = first_pair + step;
          add_products(
              sums, [&](int j) { return keys[j] + pair * 2 * kGroupSlots; },
              [&](int i) { return queries[i] + 2 * pair; }, kDot);
        }
      }
      UNROLL for (int j = 0; j < Vectors; ++j) {
        const Floats key_scales = load(buffers.split.key_scales + first + j * kLanes);
        UNROLL for (int i = 0; i < Queries; ++i) {
          store(buffers.scores[i] + first + j * kLanes, to_floats(sums[i][j]) * key_scales);
        }
      }
    }
  }

  // Turns the scores into int16 weights, and fills in each query's SoftmaxState apart from its weighted values.
  // Each pass covers all queries, so that one query's reduction across lanes overlaps with the next query's loop.
  __attribute__((noinline)) void scores_to_weights(const QueryList& tile, Range offsets, float* weight_scales) const {
    Buffers& buffers = buffers_;
    const int num_queries = tile.size;
    float max_scores[kTileQueries];
    for (int i = 0; i < num_queries; ++i) {
      float* scores = buffers.scores[i];
      const int first_visible = std::clamp(tile.visible(i).first - split_start_, offsets.first, offsets.end);
      const int end_visible = std::clamp(tile.visible(i).end - split_start_, offsets.first, offsets.end);
      std::fill(scores + offsets.first, scores + first_visible, -kInfinity);
      std::fill(scores + end_visible, scores + offsets.end, -kInfinity);
      Floats lane_max = splat(-kInfinity);
      for (int first = offsets.first; first < offsets.end; first += kGroupSlots) {
        Floats group_max = load(scores + first);
        UNROLL for (int k = kLanes; k < kGroupSlots; k += kLanes) group_max = max(load(scores + first + k), group_max);
        lane_max = max(group_max, lane_max);
      }
      max_scores[i] = reduce_max(lane_max);
    }

    for (int i = 0; i < num_queries; ++i) {
      float* scores = buffers.scores[i];
      const float max_score = max_scores[i], scale = query_scale(tile.indices[i]), factor = scale * kLog2E;
      Floats weight_sum = {}, scaled_sum = {}, scaled_max = {};
      _Pragma("GCC unroll 2") for (int offset = offsets.first; offset < offsets.end; offset += kLanes) {
        const Floats weights = exp2((load(scores + offset) - max_score) * factor);
        const Floats scaled = weights * load(buffers.split.value_scales + offset);
        store(scores + offset, scaled);
        weight_sum += weights;
        scaled_sum += scaled;
        scaled_max = max(scaled, scaled_max);
      }
      tile.state(i) = {max_score * scale, reduce_sum(weight_sum)};
      weight_scales[i] = choose_scale(reduce_max(scaled_max), reduce_sum(scaled_sum), kSplitSize);
    }

    for (int i = 0; i < num_queries; ++i) {
      const float inverse_scale = 1 / weight_scales[i];
      for (int first = offsets.first; first < offsets.end; first += kGroupSlots) {
        UNROLL for (int k = 0; k < kGroupSlots; k += kLanes) {
          store(buffers.weights[i] + first + k, round_to_ints(load(buffers.scores[i] + first + k) * inverse_scale));
        }
      }
    }
  }

  // Computes Vectors * kLanes dimensions of each query's weighted sum of values, starting at dimension `d`.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void weigh_values(const QueryList& tile, Range offsets, const float* weight_scales,
                                              int d) const {
    const Buffers& buffers = buffers_;
    const size_t head_dim = head_dim_;
    Ints sums[Queries][Vectors] = {};
    for (size_t first = offsets.first; first < size_t(offsets.end); first += kGroupSlots) {
      const int16_t* values = buffers.split.groups[first / kGroupSlots].values(head_dim) + 2 * d;
      UNROLL for (int slot = 0; slot < kGroupSlots; slot += 2, values += 2 * head_dim) {
        add_products(
            sums, [&](int j) { return values + 2 * j * kLanes; },
            [&](int i) { return buffers.weights[i] + first + slot; }, kDot);
      }
    }
    UNROLL for (int i = 0; i < Queries; ++i) {
      float* out = tile.state(i).weighted_values() + d;
      UNROLL for (int j = 0; j < Vectors; ++j) store(out + j * kLanes, to_floats(sums[i][j]) * weight_scales[i]);
    }
  }

  const Attention& op_;
  const int32_t* const page_table_;
  const int kv_head_;
  const int head_dim_;
  Buffers& buffers_;
  char* const gathered_groups_;
  char* const queries_;
  int split_start_ = 0;
};
