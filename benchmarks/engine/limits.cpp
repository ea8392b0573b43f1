// What this machine can do at best: memory reads, float multiply-adds and byte multiply-adds. Prints JSON.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "threads.h"

using namespace simd;

constexpr size_t kBytes = size_t(1) << 29;
constexpr int kPasses = 24;  // about half a second, as long as a timed decode. On a shared host one pass can be far faster.
constexpr int kSums = 12, kRepeats = 2'000'000;

// The best rate of several rounds, in 1e9 a second, at which all threads get through `amount` each.
template <class Work>
double rate(Threads& threads, double amount, int rounds, const Work& work) {
  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    auto began = std::chrono::steady_clock::now();
    threads.run(threads.count(), work);
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
    best = std::max(best, amount * threads.count() / seconds.count() / 1e9);
  }
  return best;
}

template <class V>
void keep(V value) {
  [[maybe_unused]] volatile V kept = value;
}

// Independent chains of `step`, with no memory traffic.
template <class V, class Step>
void chains(const Step& step) {
  volatile uint32_t unknown = 0;
  V sums[kSums];
  UNROLL for (int i = 0; i < kSums; ++i) sums[i] = V(Words{} + unknown);
  Words operand = Words{} + unknown;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    UNROLL for (int i = 0; i < kSums; ++i) sums[i] = step(sums[i], operand);
  }
  UNROLL for (int i = 0; i < kSums; ++i) keep(sums[i]);
}

#if defined(SIMD_AMX)
// The same on AMX, for `depth` columns to a row of inputs.
template <class Step>
double tiled_rate(Threads& threads, int depth, const Step& step) {
  constexpr int kTiledRepeats = kRepeats / 10;
  return rate(threads, 2.0 * 4 * amx::kRows * kLanes * depth * kTiledRepeats, 40, [&](int, int) {
    const amx::Registers registers(sizeof(Words));
    for (int repeat = 0; repeat < kTiledRepeats; ++repeat) step();
  });
}
#endif

int main(int, char** arguments) {
  Threads threads(std::atoi(arguments[1]));
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
#if defined(MADV_HUGEPAGE)
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, kBytes);
  size_t share = kBytes / threads.count() / 256 * 256 - 4 * 4736;  // odd, so that streams use other cache sets
  auto read = [&](size_t streams, int index) {
    Words sum = {};
    for (size_t at = 0, length = share / streams; at < length; at += 64) {
      for (size_t stream = 0; stream < streams; ++stream) {
        const char* line = memory + index * share + stream * length + at;
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(line) + 384));
        sum ^= load_as<Words>(line);
      }
    }
    keep(sum);
  };
  double peak = 0;
  size_t best_streams = 1;
  for (size_t streams : {1, 2, 4}) {  // how many a core needs to fill its queue of misses differs among CPUs
    double found = rate(threads, double(share), 40, [&](int index, int) { read(streams, index); });
    if (found > peak) peak = found, best_streams = streams;
  }
  double sustained = rate(threads, double(share) * kPasses, 8, [&](int index, int) {
    for (int pass = 0; pass < kPasses; ++pass) read(best_streams, index);
  });
  double operations = 2.0 * kLanes * kSums * kRepeats;
#if defined(SIMD_DOT_BFLOAT16)
  double floats = rate(threads, 2 * operations, 40, [](int, int) {
    chains<Floats>([](Floats sum, Words x) { return dot_bfloat16(sum, x, x); });
  });
#else
  double floats = rate(threads, operations, 40, [](int, int) {
    chains<Floats>([](Floats sum, Words x) { return fma(Floats(x), Floats(x), sum); });
  });
#endif
  double bytes = rate(threads, 4 * operations, 40, [](int, int) {
    chains<Ints>([](Ints sum, Words w) {
      settle(w);  // or the product would be computed once
      return dot_bytes(sum, w, w);
    });
  });
#if defined(SIMD_AMX)
  if (amx::granted()) {
    floats = tiled_rate(threads, 32, [] {
      amx::dot_bfloat16<0, 4, 6>(), amx::dot_bfloat16<1, 4, 7>();
      amx::dot_bfloat16<2, 5, 6>(), amx::dot_bfloat16<3, 5, 7>();
    });
    bytes = tiled_rate(threads, 64, [] {
      amx::dot_bytes<0, 4, 6>(), amx::dot_bytes<1, 4, 7>(), amx::dot_bytes<2, 5, 6>(), amx::dot_bytes<3, 5, 7>();
    });
  }
#endif
  std::printf(R"({"gb_per_s": %.1f, "peak_gb_per_s": %.1f, "float_gop_per_s": %.0f, "byte_gop_per_s": %.0f})",
              sustained, peak, floats, bytes);
}
