// How linear.cpp and integer_gemm.cpp divide a GEMM into tasks, and how they read memory.
#pragma once

#include "formats.h"

// The size of a tile group's inputs. It is estimated as half of L2: 512 KB on Zen 3, and 2 MB on a core with AMX.
constexpr size_t kTileGroupBytes = 256 << 10, kAmxTileGroupBytes = 1 << 20;

// Whether a core reads memory faster from several addresses at once. Zen 3 and the Xeon do, but Zen 4 and 5 do not.
constexpr bool kUseStreams = !kAvx512 || kXeon;
constexpr int kStreams = 4;

// How many bytes ahead to prefetch the weights. They were tuned on Zen 3 (AVX2), Zen 4 (other AVX-512), Zen 5 and a
// Xeon with AMX. A distance that exceeds what a core can keep in flight slows it by a fifth.
constexpr size_t kPrefetchDistance = kZen5 || kXeon ? 4096 : kAvx512 ? 384 : 1536;
constexpr size_t kStreamPrefetchDistance = kXeon ? 4096 : 384;  // for each of kStreams streams

// These two are estimates.
constexpr int kMinTilesPerGroup = 4;         // smaller groups would read the weights from memory too often
constexpr int kMinStreamTasksPerThread = 4;  // fewer tasks would leave the threads unequally loaded

inline size_t total_tokens(const Gemm* gemms, int num_gemms) {
  size_t num_tokens = 0;
  for (int i = 0; i < num_gemms; ++i) num_tokens += gemms[i].num_tokens;
  return num_tokens;
}

inline int max_tiles_per_group(size_t tile_bytes, size_t group_bytes) {
  return std::max(int(group_bytes / tile_bytes), kMinTilesPerGroup);
}

// Returns whether a task with a single token should read kStreams strips side by side.
inline bool can_use_streams(const Context& context, int num_strips, int num_gemms) {
  return kUseStreams && num_strips >= kStreams &&
         num_gemms * num_strips >= kMinStreamTasksPerThread * kStreams * context.threads.size();
}
