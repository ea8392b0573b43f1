// What attention.cpp shares with the kernels that read and write a KV cache: the three *_attention.h.
//
// A kernel serves one KV head of one sequence, on one thread. It is a class with:
//
//   scratch_bytes  the scratch memory that it needs for a number of queries
//   write          stores one position's key and value
//   preload        brings positions into the CPU's cache
//   set_query      takes one query, after the norm, the scale and RoPE
//   begin_split    prepares to read the positions of one KV split
//   attend_tile    computes the softmax states of a tile's queries over the positions of that split that they see
#pragma once

#include "context.h"

// These two follow from the register count: a tile's accumulators and operands must all stay in registers.
constexpr int kTileQueries = 6;
constexpr int kMaxTileVectors = 4;
// Estimated from cache sizes: a split's scores stay in L1, and its keys and values in L2. It affects rounding.
constexpr int kSplitSize = 256;
// Floats between two queries' scores. The padding takes the vectors that overhang a split.
constexpr int kScoreStride = kSplitSize + (kMaxTileVectors + 1) * kLanes;

// Returns how many vectors of positions, or of dimensions, each query of a tile accumulates at once.
constexpr int tile_vectors(int num_queries) { return kRegisters == 32 || num_queries <= 3 ? kMaxTileVectors : 2; }

// A half-open range of positions.
struct Range {
  int first, end;

  bool empty() const { return first >= end; }
  int first_split() const { return first / kSplitSize; }
  int end_split() const { return divide_up(end, kSplitSize); }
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

  // `smaller_factor` is exp(-|max_score - next.max_score|), which the caller computes for many states at once.
  void merge(SoftmaxState& next, float smaller_factor, int head_dim) {
    const float factors[] = {smaller_factor, 1};  // indexed, because a branch would often be mispredicted
    const bool next_is_larger = next.max_score > max_score;
    const float factor = factors[!next_is_larger], next_factor = factors[next_is_larger];
    *this = {std::max(max_score, next.max_score), weight_sum * factor + next.weight_sum * next_factor};
    for (int d = 0; d < head_dim; d += kLanes) {
      store(weighted_values() + d,
            load(weighted_values() + d) * factor + load(next.weighted_values() + d) * next_factor);
    }
  }
};

// Some of a task's queries, in ascending order. A tile is a list of up to kTileQueries queries, which share one read
// of the keys and values.
struct QueryList {
  int* indices;
  int size;
  int head_dim;
  const Range* all_visible;  // for each query of the task, the positions that it sees
  float* all_states;         // receives a SoftmaxState for each query of the task

  Range visible(int i) const { return all_visible[indices[i]]; }
  SoftmaxState& state(int i) const { return SoftmaxState::at(all_states, head_dim, indices[i]); }
  QueryList with_indices(int* others, int count) const { return {others, count, head_dim, all_visible, all_states}; }
};

// Calls add(i, j) for each query i and vector j of a tile's accumulators.
// The shorter side is the inner loop, so that its operands stay in registers.
template <int Queries, int Vectors, class Add>
INLINE void for_each_accumulator(const Add& add) {
  UNROLL for (int n = 0; n < Queries * Vectors; ++n) {
    if constexpr (Queries < Vectors) add(n % Queries, n / Queries);
    else add(n / Vectors, n % Vectors);
  }
}

// sums[i][j] = dot(sums[i][j], the vector at vector_at(j), the word at word_at(i) in every lane)
template <int Queries, int Vectors, class VectorAt, class WordAt, class Dot>
INLINE void add_products(Ints (&sums)[Queries][Vectors], const VectorAt& vector_at, const WordAt& word_at,
                         const Dot& dot) {
  Words vectors[Vectors], words[Queries];
  for_each_accumulator<Queries, Vectors>([&](int i, int j) __attribute__((always_inline)) {
    if (i == 0) pin_to_register(vectors[j] = load_as<Words>(vector_at(j)));
    if (j == 0) words[i] = splat_word(word_at(i));
    pin_to_register(sums[i][j] = dot(sums[i][j], vectors[j], words[i]));
  });
}

// Brings blocks of memory into the CPU's cache by reading one byte of each line, from several blocks at a time.
// Sequential reads start the hardware prefetcher, which is faster than prefetch instructions inside the inner loops.
template <class AddressOf>
void preload_blocks(int num_blocks, size_t block_bytes, const AddressOf& address_of) {
  constexpr int kStreams = 4;  // how many blocks are read side by side
  const int blocks_per_stream = divide_up(num_blocks, kStreams);
  for (int i = 0; i < blocks_per_stream; ++i) {
    const volatile char* streams[kStreams];
    UNROLL for (int s = 0; s < kStreams; ++s) {
      streams[s] = reinterpret_cast<const char*>(address_of(std::min(i + s * blocks_per_stream, num_blocks - 1)));
    }
    for (size_t offset = 0; offset < block_bytes; offset += 64) {
      UNROLL for (int s = 0; s < kStreams; ++s) [[maybe_unused]] char byte = streams[s][offset];
    }
  }
}
