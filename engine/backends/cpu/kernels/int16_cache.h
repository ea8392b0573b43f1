// The layout of a float16 KV cache whose keys and values are kept as int16 codes. int16_attention.h computes with it.
//
// Each key and each value has one scale, a power of two, that puts its largest code between 2^13 and 2^14. An element
// is rounded to float16 first, and then to a multiple of the scale. So code * scale is always a float16, the largest
// element loses nothing, and encoding a decoded row gives the same codes. Rows therefore travel to other nodes and
// backends as ordinary float16, with no further loss.
//
// A token's slot is page * block_size + its offset in the page. Whatever the block size, kGroupSlots consecutive slots
// form a group, which holds for each KV head in turn:
//
//   key scales, value scales  [slot], as bfloat16
//   keys                      [dimension / 2][slot][2]   so that a SIMD lane is a position
//   values                    [slot / 2][dimension][2]   so that a lane is a dimension
#pragma once

#include "context.h"

constexpr int kGroupSlots = 16;
constexpr int kCodeBits = 14;  // the magnitude of a code is below 2^kCodeBits

inline size_t slot_of(const Attention& op, const int32_t* page_table, int position) {
  return size_t(page_table[position / op.block_size]) * op.block_size + position % op.block_size;
}

// One KV head's part of a group.
class SlotGroup {
 public:
  SlotGroup() = default;
  explicit SlotGroup(void* data) : data_(static_cast<int16_t*>(data)) {}

  // Returns the group of the op's cache that holds `slot`.
  static SlotGroup of(const Attention& op, int kv_head, size_t slot) {
    const size_t index = slot / kGroupSlots * op.kv_heads + kv_head;
    return SlotGroup(static_cast<char*>(op.cache) + index * bytes(op.head_dim));
  }
  static size_t bytes(int head_dim) { return 2 * kGroupSlots * (1 + head_dim) * sizeof(int16_t); }

  BFloat16* key_scales() const { return reinterpret_cast<BFloat16*>(data_); }
  BFloat16* value_scales() const { return key_scales() + kGroupSlots; }
  int16_t* keys() const { return data_ + 2 * kGroupSlots; }
  int16_t* values(int head_dim) const { return keys() + kGroupSlots * head_dim; }

  // In these methods, `index` is a slot's position in its group.
  template <class Element>
  void encode(int index, const Element* key, const Element* value, int head_dim) const {
    key_scales()[index] = encode_row(key, head_dim, [&](int d) -> int16_t& { return key_code(index, d); });
    value_scales()[index] =
        encode_row(value, head_dim, [&](int d) -> int16_t& { return value_code(index, d, head_dim); });
  }

  void decode(int index, Float16* key, Float16* value, int head_dim) const {
    for (int d = 0; d < head_dim; d += kLanes) {
      Floats key_codes = {}, value_codes = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        key_codes[lane] = key_code(index, d + lane);
        value_codes[lane] = value_code(index, d + lane, head_dim);
      }
      store(key + d, key_codes * load(key_scales() + index, 1)[0]);
      store(value + d, value_codes * load(value_scales() + index, 1)[0]);
    }
  }

  void copy(int index, SlotGroup source, int source_index, int head_dim) const {
    key_scales()[index] = source.key_scales()[source_index];
    value_scales()[index] = source.value_scales()[source_index];
    for (int d = 0; d < head_dim; ++d) {
      key_code(index, d) = source.key_code(source_index, d);
      value_code(index, d, head_dim) = source.value_code(source_index, d, head_dim);
    }
  }

 private:
  int16_t& key_code(size_t index, size_t d) const { return keys()[(d / 2 * kGroupSlots + index) * 2 + d % 2]; }
  int16_t& value_code(size_t index, size_t d, int head_dim) const {
    return values(head_dim)[(index / 2 * head_dim + d) * 2 + index % 2];
  }

  static INLINE Floats round_to_float16(Floats v) {
    Float16 rounded[kLanes];
    store(rounded, v);
    return load(rounded);
  }

  // Stores each element's code in code_at(dimension), and returns the scale.
  template <class Element, class CodeAt>
  static INLINE BFloat16 encode_row(const Element* row, int head_dim, const CodeAt& code_at) {
    // With this minimum, the smallest scale is float16's smallest step.
    Floats lane_absmax = splat(0x1p-24f * (1 << (kCodeBits - 1)));
    for (int d = 0; d < head_dim; d += kLanes) lane_absmax = max(abs(round_to_float16(load(row + d))), lane_absmax);
    const float absmax = reduce_max(lane_absmax);
    const uint32_t scale_bits = (load_as<uint32_t>(&absmax) & 0x7f800000u) - ((kCodeBits - 1) << 23);
    const float inverse_scale = 1 / load_as<float>(&scale_bits);
    for (int d = 0; d < head_dim; d += kLanes) {
      int16_t codes[kLanes];
      store(codes, round_to_ints(round_to_float16(load(row + d)) * inverse_scale));
      UNROLL for (int lane = 0; lane < kLanes; ++lane) code_at(d + lane) = codes[lane];
    }
    return {uint16_t(scale_bits >> 16)};
  }

  int16_t* data_;
};
