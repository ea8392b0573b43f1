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

struct Machine {
  explicit Machine(int thread_count) : threads(thread_count), scratch(thread_count) {}

  // Called before a job, because a worker has nowhere to report a failed allocation.
  void reserve_scratch(size_t bytes) {
    for (Scratch& own : scratch) own.reserve(bytes);
  }

  Threads threads;
  std::vector<Scratch> scratch;  // one for each thread
  Scratch shared;
  std::vector<std::function<void()>> program;

  std::vector<Token> tokens;
  std::vector<Run> runs;        // all rows, in attention's units of work
  std::vector<int> logit_rows;  // indices into tokens
  size_t chunk_count = 0;
  int longest = 0;              // the most tokens that a sequence has by the end of the step
  Draw* draws = nullptr;
  int draw_count = 0;
};

void run(Machine&, const Embed&);
void run(Machine&, const Angles&);
void run(Machine&, const Linear&);
void run(Machine&, const Attention&);
void run(Machine&, const Select&);
void run(Machine&, const Sample&);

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

// RMSNorm's factor.
inline float inverse_rms(const float* x, int count, float eps) {
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) {
    Floats v = load(x + i, count - i);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / float(count) + eps);
}
