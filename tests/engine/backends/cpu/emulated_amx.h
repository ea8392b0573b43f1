// AMX for emulated_avx512.h, as Intel's manual defines it. Unlike the real loads, these are seen by a sanitizer.
#pragma once
#include "emulated_avx512.h"

#define __AMX_TILE__

namespace simd::amx {

constexpr int kRows = 16;
inline thread_local int depth;  // lanes in a row of inputs, and rows of weights
inline thread_local uint32_t tiles[8][kRows][16];

inline bool is_permitted() { return true; }

struct TileConfig {
  explicit TileConfig(int input_bytes) { depth = input_bytes / 4; }
  ~TileConfig() { depth = 0; }
};

template <int To>
void zero() {
  std::memset(tiles[To], 0, sizeof tiles[To]);
}

template <int To>
void load(const void* from, size_t stride) {
  for (int row = 0; row < (To >= 6 ? depth : kRows); ++row) {
    std::memcpy(tiles[To][row], static_cast<const char*>(from) + row * stride, To >= 6 ? 64 : 4 * depth);
  }
}

template <int From>
void store(void* to, size_t stride) {
  for (int row = 0; row < kRows; ++row) std::memcpy(static_cast<char*>(to) + row * stride, tiles[From][row], 64);
}

template <class Sum, class Dot>
void multiply(int sums, int x, int w, Dot dot) {
  for (int row = 0; row < kRows; ++row) {
    Sum lanes[16];
    std::memcpy(lanes, tiles[sums][row], sizeof lanes);
    for (int k = 0; k < depth; ++k) {
      for (int lane = 0; lane < 16; ++lane) lanes[lane] += dot(tiles[x][row][k], tiles[w][k][lane]);
    }
    std::memcpy(tiles[sums][row], lanes, sizeof lanes);
  }
}

template <int Sums, int X, int W>
void dot_bfloat16() {
  using emulated::widen;
  multiply<float>(Sums, X, W, [](uint32_t x, uint32_t w) {
    return widen(x) * widen(w) + widen(x >> 16) * widen(w >> 16);
  });
}

template <int Sums, int X, int W>
void dot_bytes() {
  multiply<uint32_t>(Sums, X, W, [](uint32_t x, uint32_t w) {
    int sum = 0;
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(x >> shift) * int8_t(w >> shift);
    return sum;
  });
}

}  // namespace simd::amx
