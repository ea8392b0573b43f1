// The attention kernel of the option enable_int8_attention. It multiplies distant positions in int8, which is twice as
// fast as int16, and leaves all others to int16_attention.h. attention_tile.h describes its interface.
//
// A KV split is distant if the query sees all of it, and it ends some way before the query. The first split never is.
// So the positions that usually get most of the weight, the attention sink and the latest tokens, stay in int16.
//
// int8_split.h rounds a distant split to bytes, with a centre and a step for each channel. Then:
//
//   score           = (query * key steps, rounded to int8) . key codes * the query's scale + query . key centres
//   weighted values = (weights, rounded to uint8) . value codes * value steps + the sum of the weights * value means
//
// The sum of the weights is taken before they are rounded, so a weight that rounds to 0 still gets the mean value.
// A query whose scores would be too coarse uses int16 for that split. That choice, like the products, depends only on
// the query and the split, which keeps batch invariance.
//
// Overflow. With kInt16Accumulators, the scales of the queries and of the weights limit the sum of the magnitudes of
// the codes that go into one accumulator, and that of two codes whose products are added with saturation.
#pragma once

#include "int16_attention.h"
#include "int8_split.h"

class Int8Attention : public Int16Attention {
  // These two were chosen by the KL divergence of SmolLM2 and Granite on long texts.
  static constexpr int kMinDistance = 32;       // the positions between a distant split and the query
  static constexpr float kMaxScoreError = .1f;  // the standard deviation of a score's rounding error
  // That error for one dimension, in units of the query's scale. It follows from the typical sizes of the two codes.
  static constexpr float kErrorPerDimension = 16;
  static constexpr int kHalfBlockDims = kKeyBlockDims / 2;

  // One query's codes for kKeyBlockDims dimensions.
  struct QueryCodes {
    int16_t pairs[kHalfBlockDims];  // each holds the bytes of dimensions d and d + kHalfBlockDims
    uint32_t compensation;          // the initial 16-bit accumulators, which cancel kKeyCodeOffset
  };

  // These have an entry for each query of the tile.
  struct alignas(64) Buffers {
    Ints scores[kTileQueries][kSplitSize / kLanes];       // with kInt16Accumulators, the weights overwrite them
    uint32_t weight_codes[kTileQueries][kSplitSize / 4];  // in the order of weight_word
    Floats score_offsets[kTileQueries];                   // the sum of the lanes is added to each score
    float weight_scales[kTileQueries];
  };

 public:
  static bool supports(const Attention& op) {
    return op.allows_int8 && op.head_dim % kKeyBlockDims == 0 && !op.bidirectional;
  }

  // The scratch holds buffers_, split_, queries_, query_scales_, query_codes_ and the base class's scratch, in order.
  static size_t scratch_bytes(const Attention& op, int num_queries) {
    return own_scratch_bytes(op, num_queries) + Int16Attention::scratch_bytes(op, num_queries);
  }

  Int8Attention(const Attention& op, const int32_t* page_table, int kv_head, int num_queries, float* scratch)
      : Int16Attention(op, page_table, kv_head, num_queries,
                       scratch + own_scratch_bytes(op, num_queries) / sizeof(float)),
        head_dim_(op.head_dim),
        buffers_(*reinterpret_cast<Buffers*>(scratch)),
        split_(head_dim_, reinterpret_cast<char*>(&buffers_ + 1)),
        queries_(scratch + (sizeof(Buffers) + Int8Split::scratch_bytes(head_dim_)) / sizeof(float)),
        query_scales_(queries_ + num_queries * head_dim_),
        query_codes_(reinterpret_cast<QueryCodes*>(query_scales_ + num_queries)) {}

  // Any later split is prefetched while the one before it is rounded.
  void preload(Range positions) const {
    if (positions.first_split() < 2) Int16Attention::preload(positions);
  }

  void set_query(int index, const float* query) const {
    Int16Attention::set_query(index, query);
    for (int d = 0; d < head_dim_; d += kLanes) store(queries_ + index * head_dim_ + d, load(query + d));
  }

  // Computes the softmax states of those queries for which the split is distant and int8 is precise enough, and removes
  // them from the list. It must be called after begin_split.
  void attend_distant(int split, QueryList& list) const {
    auto is_distant = [&](int i) {
      const Range visible = list.visible(i);
      return visible.first <= split * kSplitSize && visible.end > (split + 1) * kSplitSize + kMinDistance;
    };
    if (split == 0) return;
    int first = 0;
    while (first < list.size && !is_distant(first)) ++first;
    if (first == list.size) return;
    SplitPrefetcher prefetcher;
    const int last_position = list.visible(list.size - 1).end - 1;
    for (int i = 0; i < kGroupsPerSplit; ++i) {
      prefetcher.groups[i] = group_at(std::min((split + 1) * kSplitSize + i * kGroupSlots, last_position));
    }
    if (!split_.encode(current_split(), prefetcher)) return;
    const int end = std::exchange(list.size, first);
    for (int i = first; i < end; ++i) query_scales_[list.indices[i]] = choose_query_scale(list.indices[i]);

    const float max_scale = kMaxScoreError / (kErrorPerDimension * std::sqrt(float(head_dim_)));
    int tile_indices[kTileQueries];
    for (int i = first; i < end;) {
      QueryList tile = list.with_indices(tile_indices, 0);
      for (; i < end && tile.size < kTileQueries; ++i) {
        const int query = list.indices[i];
        if (is_distant(i) && query_scales_[query] <= max_scale) tile.indices[tile.size++] = query;
        else list.indices[list.size++] = query;
      }
      if (tile.size) with_constant<kTileQueries>(tile.size, [&](auto size) { attend_tile_in_int8<size.value>(tile); });
    }
  }

 private:
  static size_t own_scratch_bytes(const Attention& op, int num_queries) {
    const int query_bytes = num_queries * (op.head_dim + 1) * sizeof(float);
    const int query_code_bytes = op.head_dim / kKeyBlockDims * kTileQueries * sizeof(QueryCodes);
    return sizeof(Buffers) + Int8Split::scratch_bytes(op.head_dim) + round_up(query_bytes + query_code_bytes, 64);
  }

  // Returns the smallest scale with which a query, times the keys' steps, fits in int8 and cannot overflow.
  INLINE float choose_query_scale(int index) const {
    constexpr float kMaxCodeSum = INT16_MAX / Int8Split::kKeyCodeOffset - kHalfBlockDims / 2;  // less the rounding
    const float *query = queries_ + index * head_dim_, *steps = split_.key_steps();
    auto magnitudes_at = [&](int d) { return abs(load(query + d) * load(steps + d)); };
    Floats largest = splat(1e-28f);
    for (int first = 0; first < head_dim_; first += kKeyBlockDims) {
      Floats sums = {};
      UNROLL for (int d = first; d < first + kHalfBlockDims; d += kLanes) {
        const Floats low = magnitudes_at(d), high = magnitudes_at(d + kHalfBlockDims);
        largest = max(kInt16Accumulators ? low + high : max(low, high), largest);
        sums += low + high;
      }
      if (kInt16Accumulators) largest = max(sum_per_accumulator(sums) * (INT8_MAX / kMaxCodeSum), largest);
    }
    return reduce_max(largest) * (1.f / INT8_MAX);
  }

  // Here a lane is a dimension. Even dimensions go into one 16-bit accumulator, and odd ones into the other.
  template <class V>
  static INLINE V sum_per_accumulator(V v) {
    return butterfly_sum<kLanes / 2, 2>(v);
  }

  template <int Queries>
  void attend_tile_in_int8(const QueryList& tile) const {
    constexpr int kVectors = tile_vectors(Queries);
    encode_queries(tile);
    compute_scores<Queries, kVectors>();
    scores_to_weights(tile);
    int d = 0;
    for (; d + kVectors * kLanes <= head_dim_; d += kVectors * kLanes) weigh_values<Queries, kVectors>(tile, d);
    if constexpr (kVectors * kLanes > kKeyBlockDims) {
      if (d < head_dim_) weigh_values<Queries, kKeyBlockDims / kLanes>(tile, d);
    }
  }

  // Rounds each query, times the keys' steps, and computes the offset of its scores.
  __attribute__((noinline)) void encode_queries(const QueryList& tile) const {
    const int head_dim = head_dim_;
    const float *steps = split_.key_steps(), *centres = split_.key_centres();
    float inverse_scales[kTileQueries];
    for (int i = 0; i < tile.size; ++i) inverse_scales[i] = 1 / query_scales_[tile.indices[i]];
    for (int i = 0; i < tile.size; ++i) {
      const float* query = queries_ + tile.indices[i] * head_dim;
      auto codes_at = [&](int d) { return round_to_ints(load(query + d) * load(steps + d) * inverse_scales[i]); };
      Floats offset = {};
      Ints code_sums = {};
      QueryCodes* block = query_codes_ + i;
      for (int first = 0; first < head_dim; first += kKeyBlockDims, block += kTileQueries) {
        UNROLL for (int d = first; d < first + kHalfBlockDims; d += kLanes) {
          const int other = d + kHalfBlockDims;
          const Ints low = codes_at(d), high = codes_at(other);
          store(block->pairs + (d - first), Ints(Words(high) << 8) | (low & 0xff));
          code_sums += low + high;
          offset += fma(load(query + d), load(centres + d), load(query + other) * load(centres + other));
        }
        if constexpr (kInt16Accumulators) {
          const Words initial = Words(sum_per_accumulator(code_sums) * -Int8Split::kKeyCodeOffset);
          code_sums = Ints{};
          block->compensation = (initial[0] & 0xffffu) | initial[1] << 16;
        }
      }
      // 32-bit accumulators start from 0, so the offset cancels kKeyCodeOffset for them.
      const float offset_per_code = query_scales_[tile.indices[i]] * -Int8Split::kKeyCodeOffset;
      buffers_.score_offsets[i] = fma(to_floats(code_sums), splat(offset_per_code), offset);
    }
  }

  // Computes the scores, apart from each query's scale and offset.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void compute_scores() const {
    Buffers& buffers = buffers_;
    const size_t words_per_key = head_dim_ / 4;
    const Words* keys = split_.keys();
    const QueryCodes* const query_codes = query_codes_;
    for (size_t first = 0; first < kSplitSize / kLanes; first += Vectors, keys += Vectors * words_per_key) {
      const QueryCodes* block = query_codes;
      Ints totals[Queries][Vectors] = {};
      for (size_t first_word = 0; first_word < words_per_key; first_word += kKeyBlockWords, block += kTileQueries) {
        Ints short_sums[Queries][Vectors];
        for_each_accumulator<Queries, Vectors>([&](int i, int j) __attribute__((always_inline)) {
          short_sums[i][j] = kInt16Accumulators ? Ints(splat_word(&block[i].compensation)) : Ints{};
        });
        UNROLL for (int word = 0; word < kKeyBlockWords; ++word) {
          add_products(
              kInt16Accumulators ? short_sums : totals,
              [&](int j) { return keys + j * words_per_key + first_word + word; },
              [&](int i) { return block[i].pairs + 2 * word; },
              [](Ints sum, Words key, Words query) { return dot_bytes(sum, key, query); });
        }
        add_short_sums(totals, short_sums);
      }
      for_each_accumulator<Queries, Vectors>([&](int i, int j) __attribute__((always_inline)) {
        buffers.scores[i][first + j] = totals[i][j];
      });
    }
  }

  template <int Queries, int Vectors>
  static INLINE void add_short_sums(Ints (&totals)[Queries][Vectors], const Ints (&short_sums)[Queries][Vectors]) {
    for_each_accumulator<Queries, Vectors>([&](int i, int j) __attribute__((always_inline)) {
      if (kInt16Accumulators) totals[i][j] += widen_accumulator(short_sums[i][j]);
    });
  }

  // Turns the scores into weights of one byte, and fills in each query's SoftmaxState apart from its weighted values.
  __attribute__((noinline)) void scores_to_weights(const QueryList& tile) const {
    constexpr int kVectors = kSplitSize / kLanes;
    // The largest score gets this weight, which leaves room for the error of the rough exp2.
    constexpr float kMaxWeight = 254, kLog2MaxWeight = 7.9886847f;
    constexpr float kMaxCodeSum = INT16_MAX / INT8_MAX - kRunsPerSplit;  // less the rounding
    Buffers& buffers = buffers_;
    float max_scores[kTileQueries], offsets[kTileQueries];
    for (int i = 0; i < tile.size; ++i) {
      Ints lane_max = buffers.scores[i][0];
      UNROLL for (int v = 1; v < kVectors; ++v) lane_max = max(buffers.scores[i][v], lane_max);
      max_scores[i] = reduce_max(to_floats(lane_max));
      offsets[i] = reduce_sum(buffers.score_offsets[i]);
    }

    for (int i = 0; i < tile.size; ++i) {
      const float scale = query_scales_[tile.indices[i]], factor = scale * kLog2E;
      const Floats shift = splat(kLog2MaxWeight - max_scores[i] * factor);
      Floats sums = {};
      UNROLL for (int first = 0; first < kVectors; first += 4) {
        Floats weights[4];
        UNROLL for (int v = 0; v < 4; ++v) {
          weights[v] = exp2</*Rough=*/true>(fma(to_floats(buffers.scores[i][first + v]), splat(factor), shift));
          if constexpr (kInt16Accumulators) buffers.scores[i][first + v] = Ints(weights[v]);
        }
        sums += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        if constexpr (!kInt16Accumulators) store_weight_codes(i, first, [&](int v) { return weights[v]; });
      }
      tile.state(i) = {max_scores[i] * scale + offsets[i], reduce_sum(sums) * (1 / kMaxWeight)};
      // A 16-bit accumulator gets the weights of one lane.
      buffers.weight_scales[i] = (kInt16Accumulators ? reduce_max(sums) * (1 / kMaxCodeSum) : 1) * (1 / kMaxWeight);
    }

    for (int i = 0; kInt16Accumulators && i < tile.size; ++i) {
      const float factor = 1 / (kMaxWeight * buffers.weight_scales[i]);
      UNROLL for (int first = 0; first < kVectors; first += 4) {
        store_weight_codes(i, first, [&](int v) { return Floats(buffers.scores[i][first + v]) * factor; });
      }
    }
  }

  // Rounds and stores the weights of two runs, which are the four vectors weights_at(v).
  template <class WeightsAt>
  INLINE void store_weight_codes(int query, int first_vector, const WeightsAt& weights_at) const {
    const Words low = Words(pack_to_shorts(round_to_ints(weights_at(0)), round_to_ints(weights_at(2))));
    const Words high = Words(pack_to_shorts(round_to_ints(weights_at(1)), round_to_ints(weights_at(3))));
    const Words codes = low | high << 8;
    std::memcpy(buffers_.weight_codes[query] + first_vector * kLanes / 4, &codes, sizeof codes);
  }

  // Returns where store_weight_codes puts one word of a run.
  static constexpr size_t weight_word(size_t run, size_t word) {
    return run / 2 * kLanes + run % 2 * 2 + word / 2 * 4 + word % 2;
  }

  // Computes Vectors * kLanes dimensions of each query's weighted sum of values, starting at dimension `d`.
  template <int Queries, int Vectors>
  __attribute__((noinline)) void weigh_values(const QueryList& tile, int d) const {
    const Buffers& buffers = buffers_;
    const uint32_t* const values = split_.values(d);
    Ints totals[Queries][Vectors] = {};
    _Pragma("GCC unroll 1") for (size_t word = 0; word < kRunWords; ++word) {
      const uint32_t* word_values = values + Int8Split::value_offset(0, 0, word);
      const uint32_t* word_weights = buffers.weight_codes[0] + weight_word(0, word);
      force_reload(word_weights);  // keeps the compiler from computing an address for each query and run
      Ints short_sums[Queries][Vectors] = {};
      UNROLL for (int run = 0; run < kRunsPerSplit; ++run) {
        add_products(
            kInt16Accumulators ? short_sums : totals,
            [&](int j) { return word_values + Int8Split::value_offset(j, run, 0); },
            [&](int i) { return word_weights + i * (kSplitSize / 4) + weight_word(run, 0); },
            [](Ints sum, Words value, Words weight) { return dot_bytes(sum, weight, value); });
      }
      add_short_sums(totals, short_sums);
    }
    const float *steps = split_.value_steps() + d, *means = split_.value_means() + d;
    UNROLL for (int i = 0; i < Queries; ++i) {
      SoftmaxState& state = tile.state(i);
      const float weight_sum = state.weight_sum, weight_scale = buffers.weight_scales[i];
      UNROLL for (int j = 0; j < Vectors; ++j) {
        const Floats centred = to_floats(totals[i][j]) * weight_scale * load(steps + j * kLanes);
        store(state.weighted_values() + d + j * kLanes, fma(load(means + j * kLanes), splat(weight_sum), centred));
      }
    }
  }

  const int head_dim_;
  Buffers& buffers_;
  const Int8Split split_;
  float* const queries_;           // [query][head_dim_]
  float* const query_scales_;      // for the current split
  QueryCodes* const query_codes_;  // [block of dimensions][query of the tile]
};
