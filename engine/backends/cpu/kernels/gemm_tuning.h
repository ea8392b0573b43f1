// How linear.cpp and integer_gemm.cpp divide a GEMM into tasks, and how they read memory.
#pragma once

#include "formats.h"

// The size of a tile group's inputs. It is estimated as half of L2: 512 KB on Zen 3, at least 1 MB on a Xeon, and 2 MB
// on a core with AMX.
constexpr size_t kTileGroupBytes = (kXeon ? 512 : 256) << 10, kAmxTileGroupBytes = 1 << 20;

// Whether a core reads memory faster from several addresses at once. Zen 3 and Xeons do, but Zen 4 and 5 do not.
constexpr bool kUseStreams = !kAvx512 || kXeon;
constexpr int kStreams = kXeonWithoutAmx ? 2 : 4;

// How many bytes ahead to prefetch the weights. They were tuned on Zen 3 (AVX2), Zen 4 (other AVX-512), Zen 5, and
// Xeons with and without AMX. A distance that exceeds what a core can keep in flight slows it by a fifth.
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

// Returns into how many groups a GEMM's tiles are divided. Each group's inputs fit in `group_bytes`, and there are more
// groups if the `total_strips` of all GEMMs would otherwise be too few tasks for the threads.
inline int count_tile_groups(const ThreadPool& threads, int num_tiles, size_t tile_bytes, size_t group_bytes,
                             int total_strips) {
  if (num_tiles <= 1) return num_tiles;
  const int max_group_tiles = std::max(int(group_bytes / tile_bytes), kMinTilesPerGroup);
  return std::max(divide_up(num_tiles, max_group_tiles), threads.parts_per_task(total_strips, num_tiles));
}

// Returns whether a task with a single token should read kStreams strips side by side. With several NUMA
// nodes it should not, because those strips lie far apart, in the memory of different nodes.
inline bool can_use_streams(const Context& context, int num_strips, int num_gemms) {
  return kUseStreams && context.threads.nodes().size() == 1 && num_strips >= kStreams &&
         num_gemms * num_strips >= kMinStreamTasksPerThread * kStreams * context.threads.size();
}
