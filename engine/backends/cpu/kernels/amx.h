// The instructions of AMX, which has eight tile registers, each a matrix of up to 16 vectors. These wrappers use
// assembly, because GCC 12's intrinsics do not tell the optimiser that they touch memory.
#pragma once

#include "simd.h"

#if defined(SIMD_AMX) && !defined(SIMD_EMULATED)
#include <sys/syscall.h>
#include <unistd.h>

namespace simd::amx {

constexpr int kRows = 16;

// A process must ask Linux for permission to use the tile registers, and Linux can refuse.
inline bool is_permitted() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return permitted;
}

// Configures this thread's tile registers until it is destroyed. amx_formats.h says what each register is for.
struct TileConfig {
  explicit TileConfig(int input_bytes) {
    struct {
      uint8_t palette = 1, unused[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    UNROLL for (int i = 0; i < 8; ++i) {
      config.bytes[i] = uint16_t(i / 2 == 2 ? input_bytes : sizeof(Words));
      config.rows[i] = uint8_t(i / 2 == 3 ? input_bytes / 4 : kRows);
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~TileConfig() { asm volatile("tilerelease"); }
};

template <int To>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "n"(To));
}

template <int To>
INLINE void load(const void* from, size_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "n"(To), "r"(from), "r"(stride) : "memory");
}

template <int From>
INLINE void store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "n"(From), "r"(to), "r"(stride) : "memory");
}

// Both dot products compute Sums += X W. A lane of W holds two bfloat16 values, or four signed bytes.
template <int Sums, int X, int W>
INLINE void dot_bfloat16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(X), "n"(W));
}

template <int Sums, int X, int W>
INLINE void dot_bytes() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(X), "n"(W));
}

}  // namespace simd::amx
#endif
