// The Linux calls that keep threads and memory on a NUMA node. On other systems they do nothing.
//
// Placement affects only speed, so every failure is ignored. A container may forbid these calls, for example.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace numa {

#ifdef __linux__

// Restricts the calling thread to some CPUs while this object lives. An empty list leaves the thread as it is.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(const std::vector<int>& cpus) {
    if (cpus.empty() || sched_getaffinity(0, sizeof(Mask), previous_)) return;
    Mask wanted = {};
    for (int cpu : cpus) CPU_SET_S(cpu, sizeof(Mask), wanted);
    is_bound_ = !sched_setaffinity(0, sizeof(Mask), wanted);
  }

  ~ScopedAffinity() {
    if (is_bound_) sched_setaffinity(0, sizeof(Mask), previous_);
  }

  ScopedAffinity(const ScopedAffinity&) = delete;
  ScopedAffinity& operator=(const ScopedAffinity&) = delete;

 private:
  using Mask = cpu_set_t[8];  // each has 1,024 bits, and Linux supports up to 8,192 CPUs
  Mask previous_;
  bool is_bound_ = false;
};

// Returns whether this process may choose its memory's nodes. It may not if the user has done so, as with `numactl`.
inline bool may_move_memory() {
  int policy = MPOL_DEFAULT;
  return !syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul) && policy == MPOL_DEFAULT;
}

// Moves the pages that start within some readable memory to a node. Linux skips those that another process maps too.
inline void move_to_node(const char* begin, const char* end, int node) {
  constexpr size_t kPagesPerCall = 512;
  const size_t page_bytes = sysconf(_SC_PAGESIZE);
  size_t offset = -reinterpret_cast<uintptr_t>(begin) % page_bytes;
  while (offset < size_t(end - begin)) {
    const char* pages[kPagesPerCall];
    int nodes[kPagesPerCall], results[kPagesPerCall];
    size_t count = 0;
    for (; count < kPagesPerCall && offset < size_t(end - begin); ++count, offset += page_bytes) {
      pages[count] = begin + offset;
      nodes[count] = node;
      // A page of a mapped file can be moved only after it has been read.
      [[maybe_unused]] char byte = *static_cast<const volatile char*>(pages[count]);
    }
    syscall(SYS_move_pages, 0, count, pages, nodes, results, MPOL_MF_MOVE);
  }
}

#else

struct ScopedAffinity {
  explicit ScopedAffinity(const std::vector<int>&) {}
};
inline bool may_move_memory() { return false; }
inline void move_to_node(const char*, const char*, int) {}

#endif

}  // namespace numa
