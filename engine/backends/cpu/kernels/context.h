// The state that all kernels share (threads, scratch memory, the program and the current step), and small helpers.
//
// A step's activations have a row for each token: the tokens of the first chunk, then those of the second, and so on.
// After SelectLogitRows, they have a row only for each token that needs logits.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <type_traits>
#include <vector>

#include "abi.h"
#include "simd.h"
#include "thread_pool.h"

using namespace simd;

constexpr int kFloatsPerCacheLine = 16;

constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return divide_up(count, size) * size; }

// Aligned workspace. It only grows, and its contents are lost when it does.
class Scratch {
 public:
  void reserve(size_t bytes) {
    if (bytes <= capacity_) return;
    size_t num_lines = std::max(bytes, 2 * capacity_) / sizeof(CacheLine) + 1;
    lines_.reset(new CacheLine[num_lines]);
    capacity_ = num_lines * sizeof(CacheLine);
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) CacheLine {
    char bytes[64];
  };
  std::unique_ptr<CacheLine[]> lines_;
  size_t capacity_ = 0;
};

// The sequence and position that one row of a step belongs to.
struct RowPosition {
  const Chunk* chunk;
  int position;
};

// Consecutive rows of one sequence, whose attention is computed together.
struct QueryBlock {
  int first_row, num_tokens;
};

// One GEMM: a Linear applied to `num_tokens` rows of x. Strides are in floats.
struct Gemm {
  Linear op;
  int num_tokens;
  size_t x_stride, out_stride;
  const int* x_rows = nullptr;  // the rows of x to read, or null for the first ones

  const float* input_row(int token) const { return op.x + (x_rows ? x_rows[token] : token) * x_stride; }
};

// Returns the Linear that multiplies x by one matrix of a group, with no norm, activation or residual.
inline Linear plain_linear(float* out, const float* x, const GroupMatrix& weights) {
  Linear linear = {};
  linear.out = out;
  linear.x = x;
  linear.gain = weights.gain;
  linear.bias = weights.bias;
  linear.matrix = weights.matrix;
  return linear;
}

// Thrown by a collective when the socket to another rank fails.
struct ConnectionLost {};

struct Context {
  explicit Context(std::vector<ThreadPool::Node> nodes) : threads(std::move(nodes)), thread_scratch(threads.size()) {}

  // Call this before parallel_for, because a worker thread has no way to report a failed allocation.
  void reserve_thread_scratch(size_t bytes) {
    for (Scratch& scratch : thread_scratch) scratch.reserve(bytes);
  }

  int num_rows(bool on_logit_rows) const { return int(on_logit_rows ? logit_rows.size() : rows.size()); }

  // Returns the page table, in one cache group, of the sequence that `chunk` belongs to.
  const int32_t* page_table(const Chunk* chunk, int cache_group) const {
    return chunk[cache_group * step.chunk_count].pages;
  }

  ThreadPool threads;
  std::vector<Scratch> thread_scratch;
  Scratch shared_scratch;
  Scratch lora_scratch;
  std::vector<std::function<void()>> program;
  Communicator communicator = {nullptr, nullptr, 0, 1};

  // The current step.
  std::vector<RowPosition> rows;
  std::vector<int> chunk_first_rows;
  std::vector<QueryBlock> query_blocks;  // they cover all rows
  std::vector<int> logit_rows;           // indices into `rows`
  bool has_lora_update = false;          // whether the latest Lora op has found an adapter, and written its output
  Step step = {};
};

void run(Context&, const Embed&);             // pack.cpp
void run(Context&, const InputEmbeddings&);   // context.cpp
void run(Context&, const Lora&);              // lora.cpp
void run(Context&, const Pool&);              // context.cpp
void run(Context&, const RopeTable&);         // attention.cpp
void run(Context&, const Linear&);            // linear.cpp
void run(Context&, const Attention&);         // attention.cpp
void run(Context&, const HeadLinear&);        // linear.cpp
void run(Context&, const RMSNorm&);           // context.cpp
void run(Context&, const LayerNorm&);         // context.cpp
void run(Context&, const MLAAttention&);      // mla.cpp
void run(Context&, const GatedDeltaNet&);     // delta_net.cpp
void run(Context&, const SigmoidGate&);       // experts.cpp
void run(Context&, const Route&);             // experts.cpp
void run(Context&, const Experts&);           // experts.cpp
void run(Context&, const AllReduce&);         // collectives.cpp
void run(Context&, const GatherLogits&);      // collectives.cpp
void run(Context&, const SelectLogitRows&);   // context.cpp
void run(Context&, const LoadHiddenStates&);  // context.cpp
void run(Context&, const Sample&);            // sample.cpp

// Runs several GEMMs together. Their matrices must have the same shape and storage.
void grouped_gemm(Context&, const Gemm* gemms, int num_gemms);
void grouped_integer_gemm(Context&, const Gemm* gemms, int num_gemms);  // grouped_gemm, for the storage INTEGER

// Calls visit(count) with `count`, which must be from 1 to Max, as a compile-time constant.
template <int Max, class Visit>
INLINE void with_constant(int count, const Visit& visit) {
  if (Max == 1 || count == Max) visit(std::integral_constant<int, Max>());
  else if constexpr (Max > 1) with_constant<Max - 1>(count, visit);
}

// Calls visit(element) with an element of the type that `storage` names, which must be a float format.
template <class Visit>
void with_element_type(int storage, const Visit& visit) {
  if (storage == FLOAT32) visit(float());
  else if (storage == FLOAT16) visit(Float16());
  else visit(BFloat16());
}

// Like with_element_type, but for a KV cache, which may also be FP8.
template <class Visit>
void with_cache_element_type(int storage, const Visit& visit) {
  if (storage == FP8) visit(Float8());
  else with_element_type(storage, visit);
}

// Applies RoPE to one head in place. `rope_table` holds the token's cosines, then its sines.
inline void apply_rope(float* __restrict x, const float* rope_table, int pairs, bool interleaved) {
  auto rotate_pair = [&](float& real, float& imaginary, int i) {
    float cos = rope_table[i], sin = rope_table[pairs + i];
    float new_real = real * cos - imaginary * sin;
    imaginary = imaginary * cos + real * sin;
    real = new_real;
  };
  if (interleaved) {
    for (int i = 0; i < pairs; ++i) rotate_pair(x[2 * i], x[2 * i + 1], i);
  } else {
    for (int i = 0; i < pairs; ++i) rotate_pair(x[i], x[pairs + i], i);
  }
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// Returns the factor by which RMSNorm multiplies x.
inline float inverse_rms(const float* x, int count, float eps) {
  constexpr int kChains = 4;  // independent sums hide the latency of an addition
  Floats sums[kChains] = {};
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    UNROLL for (int j = 0; j < kChains; ++j) sums[j] = fma(load(x + i + j * kLanes), load(x + i + j * kLanes), sums[j]);
  }
  Floats squares = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; i < count; i += kLanes) {
    const Floats v = load(x + i, count - i);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(reduce_sum(squares) / float(count) + eps);
}
