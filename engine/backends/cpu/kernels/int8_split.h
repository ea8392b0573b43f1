// Rounds the keys and values of one whole KV split from the cache's int16 codes to bytes, for int8_attention.h.
//
// The cache has a scale for each position, which a channel with outliers makes too coarse for eight bits. Here each
// channel has its own centre and step instead, both taken from the split's positions:
//
//   key   = centre + (code - 128) * step     the codes are unsigned, and the centre is the middle of the range
//   value = mean + code * step               the codes are signed
//
// So a constant in a channel, such as a key bias, costs no precision. The rounding takes two passes in int16
// arithmetic. The first brings all positions to the split's largest scale, and finds each channel's range.
//
// A word holds the codes that one instruction multiplies and adds up, in this order:
//
//   keys    one position's dimensions d, d + 16, d + 1, d + 17, for each even d in the first half of 32 dimensions
//   values  one dimension's positions p, p + kLanes, p + 1, p + kLanes + 1, for each even p in the first half
//           of a run, which is 2 * kLanes consecutive positions
#pragma once

#include "int16_attention.h"

constexpr int kKeyBlockDims = 32, kKeyBlockWords = kKeyBlockDims / 4;
constexpr int kRunPositions = 2 * kLanes, kRunWords = kRunPositions / 4, kRunsPerSplit = kSplitSize / kRunPositions;

// Prefetches the next split while one is rounded, so that a decoding sequence reads memory and computes at once.
class SplitPrefetcher {
 public:
  const char* groups[kGroupsPerSplit];  // the addresses of the next split's groups

  // Each step of an unrolled loop calls this with the number of vectors that the loop has read so far. The two passes
  // together read a split twice, so this prefetches half as much as they read.
  INLINE void keep_pace(size_t vectors_read) {
    constexpr size_t kVectorsPerPrefetch = 8;
    if (vectors_read % kVectorsPerPrefetch == 0) prefetch<kVectorsPerPrefetch * sizeof(Words) / 2 / 64>();
  }

  // A group has one more line than its keys and values take, because of its scales.
  INLINE void finish() { prefetch<kGroupsPerSplit>(); }

 private:
  // The lines are taken from the groups in turn.
  template <size_t Lines>
  INLINE void prefetch() {
    const char* const* first = groups + (Lines < kGroupsPerSplit ? num_lines_ % kGroupsPerSplit : 0);
    UNROLL for (size_t i = 0; i < Lines; ++i) __builtin_prefetch(first[i] + num_lines_ / kGroupsPerSplit * 64, 0, 2);
    num_lines_ += Lines;
  }

  size_t num_lines_ = 0;
};

class Int8Split {
  static constexpr int kValueRows = kSplitSize / 4;  // the words of one dimension
  static constexpr int kValueStride = 16;            // the words in a cache line
  // A position with a much larger value than the others would make the steps too coarse for them.
  static constexpr float kMaxValueScaleRatio = 8;

 public:
  static constexpr int kKeyCodeOffset = 128;

  // The scratch holds the codes of the keys, those of the values, and then four floats for each dimension.
  static size_t scratch_bytes(int head_dim) { return head_dim * (2 * kSplitSize + 4 * sizeof(float)); }

  Int8Split(int head_dim, char* scratch) : head_dim_(head_dim), key_codes_(reinterpret_cast<uint32_t*>(scratch)) {}

  // Rounds a split, or returns false if its values differ too much in size.
  __attribute__((noinline)) bool encode(const Int16Split& source, SplitPrefetcher prefetcher) const {
    Floats value_scale_sum = {};
    for (int i = 0; i < kSplitSize; i += kLanes) value_scale_sum += load(source.value_scales + i);
    const float value_unit = largest(source.value_scales);
    if (value_unit > kMaxValueScaleRatio / kSplitSize * reduce_sum(value_scale_sum)) return false;
    encode_keys(source, largest(source.key_scales), prefetcher);
    encode_values(source, value_unit, prefetcher);
    prefetcher.finish();
    return true;
  }

  // Returns the codes of the keys. Each kLanes positions take head_dim / 4 consecutive vectors.
  Words* keys() const { return reinterpret_cast<Words*>(key_codes_); }

  // Returns the codes of the values from dimension d on. They are [kValueStride dimensions][word of a run][run].
  uint32_t* values(int d) const { return value_codes() + value_offset(d / kLanes, 0, 0); }
  static constexpr size_t value_offset(size_t vector, size_t run, size_t word) {
    const size_t d = vector * kLanes;
    return (d / kValueStride * kValueRows + word * kRunsPerSplit + run) * kValueStride + d % kValueStride;
  }

  float* key_centres() const { return reinterpret_cast<float*>(value_codes() + head_dim_ * kValueRows); }
  float* key_steps() const { return key_centres() + head_dim_; }
  float* value_means() const { return key_steps() + head_dim_; }
  float* value_steps() const { return value_means() + head_dim_; }

 private:
  uint32_t* value_codes() const { return key_codes_ + head_dim_ * kSplitSize / 4; }

  static INLINE float largest(const float* scales) {
    Floats lane_max = {};
    for (int i = 0; i < kSplitSize; i += kLanes) lane_max = max(load(scales + i), lane_max);
    return reduce_max(lane_max);
  }

  // Converts factors of at most 1 to the fixed-point form that multiply_fraction takes, rounding down.
  static INLINE Ints to_fractions(Floats factors) { return to_ints(min(factors * kFractionOne, splat(INT16_MAX))); }

  static INLINE Shorts in_both_halves(Ints v) { return Shorts((Words(v) & 0xffffu) | Words(v) << 16); }
  static INLINE Ints low_halves(Shorts v) { return Ints(Words(v) << 16) >> 16; }
  static INLINE Ints high_halves(Shorts v) { return Ints(v) >> 16; }

  // In the cache's keys, a lane is a position, and its halves are two dimensions.
  INLINE void encode_keys(const Int16Split& source, float unit, SplitPrefetcher& prefetcher) const {
    constexpr int kVectors = kSplitSize / kLanes;
    Shorts to_unit[kVectors];
    const int16_t* cached[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      to_unit[v] = in_both_halves(to_fractions(load(source.key_scales + v * kLanes) * (1 / unit)));
      cached[v] = source.groups[v * kLanes / kGroupSlots].keys() + v * kLanes % kGroupSlots * 2;
    }
    auto aligned = [&](int v, int d) __attribute__((always_inline)) {
      return multiply_fraction(load_as<Shorts>(cached[v] + d * kGroupSlots), to_unit[v]);
    };

    for (int first = 0; first < head_dim_; first += kKeyBlockDims) {
      int16_t lows[kKeyBlockDims], highs[kKeyBlockDims], factors[kKeyBlockDims];
      constexpr int kPairsAtOnce = 4;
      for (int d = 0; d < kKeyBlockDims; d += 2 * kPairsAtOnce) {
        Shorts low[kPairsAtOnce], high[kPairsAtOnce];
        UNROLL for (int i = 0; i < kPairsAtOnce; ++i) low[i] = high[i] = aligned(0, first + d + 2 * i);
        UNROLL for (int v = 1; v < kVectors; ++v) {
          prefetcher.keep_pace((v - 1) * kPairsAtOnce);
          UNROLL for (int i = 0; i < kPairsAtOnce; ++i) {
            const Shorts codes = aligned(v, first + d + 2 * i);
            low[i] = min(codes, low[i]);
            high[i] = max(codes, high[i]);
          }
        }
        UNROLL for (int i = 0; i < kPairsAtOnce; ++i) {
          const Shorts lowest = -reduce_max_of_halves(-low[i]), highest = reduce_max_of_halves(high[i]);
          std::memcpy(lows + d + 2 * i, &lowest, sizeof(uint32_t));
          std::memcpy(highs + d + 2 * i, &highest, sizeof(uint32_t));
        }
      }

      for (int d = 0; d < kKeyBlockDims; d += kLanes) {
        const Floats low = to_floats(low_halves(Shorts(load_halves(lows + d))));
        const Floats high = to_floats(low_halves(Shorts(load_halves(highs + d))));
        const Ints factor = to_fractions(UINT8_MAX / max(high - low, splat(1)));
        const Floats step = unit * kFractionOne / to_floats(factor);
        store(factors + d, factor);
        store(key_steps() + first + d, step);
        store(key_centres() + first + d, fma(step, splat(kKeyCodeOffset), low * unit));
      }

      for (int word = 0; word < kKeyBlockWords; ++word) {
        Shorts low[2], factor[2];
        UNROLL for (int half = 0; half < 2; ++half) {
          low[half] = Shorts(splat_word(lows + 2 * word + half * kKeyBlockDims / 2));
          factor[half] = Shorts(splat_word(factors + 2 * word + half * kKeyBlockDims / 2));
        }
        Words* out = keys() + first / 4 + word;
        const int words_per_key = head_dim_ / 4;
        UNROLL for (int v = 0; v < kVectors; ++v, out += words_per_key) {
          prefetcher.keep_pace(2 * v);
          auto codes = [&](int half) __attribute__((always_inline)) {
            const int d = first + 2 * word + half * kKeyBlockDims / 2;
            return Words(multiply_fraction(aligned(v, d) - low[half], factor[half]));
          };
          *out = codes(0) | codes(1) << 8;
        }
      }
    }
  }

  // In the cache's values, a lane is a dimension, and its halves are two positions.
  INLINE void encode_values(const Int16Split& source, float unit, SplitPrefetcher& prefetcher) const {
    constexpr int kVectors = kKeyBlockDims / kLanes;
    const size_t head_dim = head_dim_;
    int16_t to_unit[kSplitSize];
    for (int i = 0; i < kSplitSize; i += kLanes) {
      store(to_unit + i, to_fractions(load(source.value_scales + i) * (1 / unit)));
    }

    for (int first = 0; first < head_dim_; first += kKeyBlockDims) {
      auto aligned = [&](size_t position, int j) __attribute__((always_inline)) {
        const int16_t* group = source.groups[position / kGroupSlots].values(head_dim);
        const Shorts codes = load_as<Shorts>(group + position % kGroupSlots * head_dim + 2 * (first + j * kLanes));
        return multiply_fraction(codes, Shorts(splat_word(to_unit + position)));
      };

      Shorts low[kVectors], high[kVectors];
      Ints sum[kVectors] = {};
      UNROLL for (int j = 0; j < kVectors; ++j) low[j] = high[j] = aligned(0, j);
      for (size_t group_start = 0; group_start < kSplitSize; group_start += kGroupSlots) {
        UNROLL for (size_t slot = 0; slot < kGroupSlots; slot += 2) {
          prefetcher.keep_pace(slot / 2 * kVectors);
          UNROLL for (int j = 0; j < kVectors; ++j) {
            const Shorts codes = aligned(group_start + slot, j);
            low[j] = min(codes, low[j]);
            high[j] = max(codes, high[j]);
            sum[j] = dot_int16(sum[j], Words(codes), Words(Shorts{} + 1));
          }
        }
      }

      Shorts mean[kVectors], factor[kVectors];
      UNROLL for (int j = 0; j < kVectors; ++j) {
        const Ints rounded_mean = round_to_ints(to_floats(sum[j]) * (1.f / kSplitSize));
        mean[j] = in_both_halves(rounded_mean);
        const Shorts distances = max(high[j] - mean[j], mean[j] - low[j]);
        const Floats distance = max(to_floats(low_halves(distances)), to_floats(high_halves(distances)));
        const Ints fraction = to_fractions(INT8_MAX / max(distance, splat(1)));
        factor[j] = in_both_halves(fraction);
        store(value_means() + first + j * kLanes, to_floats(rounded_mean) * unit);
        store(value_steps() + first + j * kLanes, unit * kFractionOne / to_floats(fraction));
      }

      uint32_t* const out = values(first);
      for (size_t run = 0; run < kRunsPerSplit; ++run) {
        UNROLL for (size_t word = 0; word < kRunWords; ++word) {
          prefetcher.keep_pace(word * 2 * kVectors);
          UNROLL for (int j = 0; j < kVectors; ++j) {
            auto codes = [&](size_t position) __attribute__((always_inline)) {
              return Words(multiply_fraction(aligned(position, j) - mean[j], factor[j]));
            };
            const size_t position = run * kRunPositions + 2 * word;
            const Words bytes = (codes(position) & 0x00ff00ffu) | Words(UnsignedShorts(codes(position + kLanes)) << 8);
            std::memcpy(out + value_offset(j, run, word), &bytes, sizeof bytes);
          }
        }
      }
    }
  }

  const int head_dim_;
  uint32_t* const key_codes_;
};
