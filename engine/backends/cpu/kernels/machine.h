// The state that ops share: threads, scratch memory and the step in hand.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <type_traits>
#include <vector>

#include "abi.h"
#include "simd.h"
#include "threads.h"

using namespace simd;

constexpr int kLineFloats = 16;  // in a cache line

constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return divide_up(count, size) * size; }

// Aligned memory that only grows, and keeps nothing from one use to the next.
class Scratch {
 public:
  void reserve(size_t bytes) {
    if (bytes <= capacity_) return;
    size_t lines = std::max(bytes, 2 * capacity_) / sizeof(Line) + 1;
    lines_.reset(new Line[lines]);
    capacity_ = lines * sizeof(Line);
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

// One row of a step.
struct Token {
  const Chunk* chunk;
  int position;
};

// Consecutive rows of one sequence.
struct Run {
  int row, count;
};

// A Linear over `tokens` rows of x: those that `rows` lists, or with no list the first ones.
struct Job {
  Linear op;
  int tokens;
  size_t x_stride, out_stride;
  const int* rows = nullptr;
};

struct PeerLost {};

struct Machine {
  explicit Machine(int thread_count) : threads(thread_count), scratch(thread_count) {}

  // Called before a job, because a worker has nowhere to report a failed allocation.
  void reserve_scratch(size_t bytes) {
    for (Scratch& own : scratch) own.reserve(bytes);
  }

  int rows(bool on_logit_rows) const { return int(on_logit_rows ? logit_rows.size() : tokens.size()); }

  // Returns the page table, in one cache group, of the sequence that `chunk` belongs to.
  const int32_t* page_table(const Chunk* chunk, int cache_group) const {
    return chunk[cache_group * step.chunk_count].pages;
  }

  Threads threads;
  std::vector<Scratch> scratch;  // one for each thread
  Scratch shared;
  std::vector<std::function<void()>> program;
  Peers peers = {nullptr, nullptr, 0, 1};

  std::vector<Token> tokens;
  std::vector<Run> runs;        // all rows, in attention's units of work
  std::vector<int> logit_rows;  // indices into tokens
  int longest = 0;              // the most tokens that a sequence has by the end of the step
  Step step = {};
};

void run(Machine&, const Embed&);
void run(Machine&, const RopeTable&);
void run(Machine&, const Linear&);
void run(Machine&, const Attention&);
void run(Machine&, const HeadLinear&);
void run(Machine&, const RMSNorm&);
void run(Machine&, const MLAAttention&);
void run(Machine&, const Route&);
void run(Machine&, const Experts&);
void run(Machine&, const AllReduce&);
void run(Machine&, const GatherLogits&);
void run(Machine&, const SelectLogitRows&);
void run(Machine&, const LoadHiddenStates&);
void run(Machine&, const Sample&);

// Runs jobs whose matrices have one shape and storage, as one.
void multiply(Machine&, const Job* jobs, int count);

// Calls visit(count), with a count from 1 to Most as a compile-time constant.
template <int Most, class Visit>
INLINE void with_constant(int count, const Visit& visit) {
  if (Most == 1 || count == Most) visit(std::integral_constant<int, Most>());
  else if constexpr (Most > 1) with_constant<Most - 1>(count, visit);
}

// Calls visit(element), with an element of the type that an unquantised `storage` names.
template <class Visit>
void with_element(int storage, const Visit& visit) {
  if (storage == FLOAT32) visit(float());
  else if (storage == FLOAT16) visit(Float16());
  else visit(BFloat16());
}

// The same for a cache, which may also be FP8.
template <class Visit>
void with_cache_element(int storage, const Visit& visit) {
  if (storage == FP8) visit(Float8());
  else with_element(storage, visit);
}

// RoPE, in place. `rope_table` holds a token's cosines, then its sines.
inline void turn(float* __restrict x, const float* rope_table, int pairs, bool interleaved) {
  auto turn_pair = [&](float& a, float& b, int i) {
    float cos = rope_table[i], sin = rope_table[pairs + i], real = a * cos - b * sin;
    b = b * cos + a * sin;
    a = real;
  };
  if (interleaved) for (int i = 0; i < pairs; ++i) turn_pair(x[2 * i], x[2 * i + 1], i);
  else for (int i = 0; i < pairs; ++i) turn_pair(x[i], x[pairs + i], i);
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// RMSNorm's factor.
inline float inverse_rms(const float* x, int count, float eps) {
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) {
    Floats v = load(x + i, count - i);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / float(count) + eps);
}
