// What attention.cpp shares with the kernels that read and write a KV cache: float_attention.h and int16_attention.h.
//
// A kernel serves one KV head of one sequence, on one thread. It is a class with:
//
//   scratch_bytes  the scratch memory that it needs for a number of queries
//   write          stores one position's key and value
//   preload        brings positions into the CPU's cache
//   set_query      takes one query, after the norm, the scale and RoPE
//   begin_split    prepares to read the positions of one KV split
//   attend_tile    computes the softmax states of a QueryTile over that split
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

// Consecutive queries, which share one read of the keys and values.
struct QueryTile {
  int first_query;
  const Range* visible;  // for each query, the positions that it sees
  Range positions;       // those positions of the split that any of the queries sees
  float* states;         // receives each query's SoftmaxState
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

// Brings blocks of memory into the CPU's cache by reading one byte of each line, from several blocks at a time.
// Sequential reads start the hardware prefetcher, which is faster than prefetch instructions inside the inner loops.
template <class AddressOf>
void preload_blocks(int num_blocks, size_t block_bytes, const AddressOf& address_of) {
  constexpr int kStreams = 4;  // as for the weights in linear.cpp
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
