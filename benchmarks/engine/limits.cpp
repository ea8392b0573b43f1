// Measures this machine's roofline: its memory bandwidth, and its peak rates of float and int8 multiply-adds.
// The only argument is the number of threads, and the output is JSON.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "amx.h"
#include "thread_pool.h"

using namespace simd;

constexpr size_t kBufferBytes = size_t(1) << 29;
// These passes take about half a second, as a timed decode does. On a shared host, a single pass can be far faster.
constexpr int kSustainedPasses = 24;
constexpr int kAccumulators = 12, kRepeats = 2'000'000;

// Runs `work` on all threads for several rounds, and returns the best total rate in units of 1e9 a second.
template <class Work>
double best_rate(ThreadPool& threads, double work_per_thread, int rounds, const Work& work) {
  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    auto start = std::chrono::steady_clock::now();
    threads.parallel_for(threads.size(), work);
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, work_per_thread * threads.size() / seconds.count() / 1e9);
  }
  return best;
}

template <class V>
void do_not_optimize(V value) {
  [[maybe_unused]] volatile V sink = value;
}

// Repeats `step` on kAccumulators independent accumulators, which hides its latency, with no memory traffic.
template <class V, class Step>
void run_dependency_chains(const Step& step) {
  volatile uint32_t opaque_zero = 0;
  V sums[kAccumulators];
  UNROLL for (int i = 0; i < kAccumulators; ++i) sums[i] = V(Words{} + opaque_zero);
  Words operand = Words{} + opaque_zero;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    UNROLL for (int i = 0; i < kAccumulators; ++i) {
      V sum = step(sums[i], operand);
      pin_to_register(sum);  // otherwise the compiler stores each sum, which lowers the rate by a quarter
      sums[i] = sum;
    }
  }
  UNROLL for (int i = 0; i < kAccumulators; ++i) do_not_optimize(sums[i]);
}

#if defined(SIMD_AMX)
// Returns the rate of `step`, which does four AMX products with `depth` columns each.
template <class Step>
double best_amx_rate(ThreadPool& threads, int depth, const Step& step) {
  constexpr int kAmxRepeats = kRepeats / 10;
  return best_rate(threads, 2.0 * 4 * amx::kRows * kLanes * depth * kAmxRepeats, 40, [&](int, int) {
    const amx::TileConfig tile_config(sizeof(Words));
    for (int repeat = 0; repeat < kAmxRepeats; ++repeat) step();
  });
}
#endif

int main(int, char** arguments) {
  ThreadPool threads({ThreadPool::Node{std::atoi(arguments[1]), {}, -1}});
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kBufferBytes));
#if defined(MADV_HUGEPAGE)
  madvise(memory, kBufferBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, kBufferBytes);
  // The size is far from a power of two, so that the streams map to different cache sets.
  size_t bytes_per_thread = kBufferBytes / threads.size() / 256 * 256 - 4 * 4736;
  auto read = [&](size_t streams, int index) {
    Words sum = {};
    for (size_t offset = 0, length = bytes_per_thread / streams; offset < length; offset += 64) {
      for (size_t stream = 0; stream < streams; ++stream) {
        const char* line = memory + index * bytes_per_thread + stream * length + offset;
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(line) + 384));
        sum ^= load_as<Words>(line);
      }
    }
    do_not_optimize(sum);
  };
  double peak = 0;
  size_t best_streams = 1;
  for (size_t streams : {1, 2, 4}) {  // CPUs differ in how many sequential streams saturate a core
    double bandwidth = best_rate(threads, double(bytes_per_thread), 40, [&](int index, int) { read(streams, index); });
    if (bandwidth > peak) {
      peak = bandwidth;
      best_streams = streams;
    }
  }
  double sustained = best_rate(threads, double(bytes_per_thread) * kSustainedPasses, 8, [&](int index, int) {
    for (int pass = 0; pass < kSustainedPasses; ++pass) read(best_streams, index);
  });
  double operations = 2.0 * kLanes * kAccumulators * kRepeats;
#if defined(SIMD_DOT_BFLOAT16)
  double float_rate = best_rate(threads, 2 * operations, 40, [](int, int) {
    run_dependency_chains<Floats>([](Floats sum, Words x) { return dot_bfloat16(sum, x, x); });
  });
#else
  double float_rate = best_rate(threads, operations, 40, [](int, int) {
    run_dependency_chains<Floats>([](Floats sum, Words x) { return fma(Floats(x), Floats(x), sum); });
  });
#endif
  double int8_rate = best_rate(threads, 4 * operations, 40, [](int, int) {
    run_dependency_chains<Ints>([](Ints sum, Words& w) {
      pin_to_register(w);  // otherwise the compiler would hoist the product out of the loop
      return dot_bytes(sum, w, w);
    });
  });
#if defined(SIMD_AMX)
  if (amx::is_permitted()) {
    float_rate = best_amx_rate(threads, 32, [] {
      amx::dot_bfloat16<0, 4, 6>(), amx::dot_bfloat16<1, 4, 7>();
      amx::dot_bfloat16<2, 5, 6>(), amx::dot_bfloat16<3, 5, 7>();
    });
    int8_rate = best_amx_rate(threads, 64, [] {
      amx::dot_bytes<0, 4, 6>(), amx::dot_bytes<1, 4, 7>(), amx::dot_bytes<2, 5, 6>(), amx::dot_bytes<3, 5, 7>();
    });
  }
#endif
  std::printf(R"({"gb_per_s": %.1f, "peak_gb_per_s": %.1f, "float_gop_per_s": %.0f, "byte_gop_per_s": %.0f})",
              sustained, peak, float_rate, int8_rate);
}
