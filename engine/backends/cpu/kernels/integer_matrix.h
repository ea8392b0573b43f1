// The packed layout of a matrix that the checkpoint has quantised already. It keeps the checkpoint's codes and scales.
// IntegerFormat in program/weights.py gives the formula for a weight.
//
// As in formats.h, the matrix is divided into strips of two panels, and a SIMD lane is a row. A strip holds its groups
// in column order, so that it is read from start to end. A group is its parameters, and then its codes in blocks of 32
// columns. Each parameter is stored as [panel][lane]:
//
//   scales and minimums          in the format's scale_storage
//   zero points                  one byte each, from which the middle code has been subtracted
//   sub-scales and sub-minimums  one byte each, for one sub-group after the other
//
// A format stores only the parameters that it has. A kernel decodes them into one scale and one offset for each "span",
// which is 16 or 32 columns, so that weight = (code - middle code) * scale + offset. The inner loops then depend only
// on the width of the codes. In a symmetric format the offset is 0.
#pragma once

#include "formats.h"

constexpr int kCodeBlockColumns = 32;
constexpr int kQuadsPerBlock = kCodeBlockColumns / 4;  // a quad is four columns, whose codes are the bytes of one word

// The codes of 32 columns of a strip. Their low bits and their high bits are kept in separate words, so that each field
// has a width that divides a byte.
// With a MaxLevel, a code is an index into the format's levels, none of which is larger than that.
template <int Bits, int MaxLevel = 0>
struct CodeBlock {
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHighBits = Bits - kLowBits;
  static constexpr int kMiddleCode = MaxLevel ? (MaxLevel + 1) / 2 : 1 << (Bits - 1);
  // Only GGUF's K-quants have these widths, and their sub-groups have 16 columns.
  static constexpr int kSpanColumns = Bits == 2 || Bits == 3 || Bits == 6 ? 16 : 32;

  Words words[Bits][kPanels];

  INLINE Words quad(int index, int panel, [[maybe_unused]] const uint8_t* levels) const {
    Words codes = field<kLowBits>(0, index, panel);
    if constexpr (kHighBits > 0) codes |= field<kHighBits>(kLowBits, index, panel) << kLowBits;
    if constexpr (MaxLevel > 0) return look_up_bytes(levels, codes);
    return codes;
  }

  // Stores a quad in a block that was zeroed before.
  void set_quad(int index, int panel, Words codes) {
    words[index * kLowBits / 8][panel] |= (codes & mask(kLowBits)) << index * kLowBits % 8;
    if constexpr (kHighBits > 0) {
      words[kLowBits + index * kHighBits / 8][panel] |= (codes >> kLowBits & mask(kHighBits)) << index * kHighBits % 8;
    }
  }

 private:
  static constexpr uint32_t mask(int width) { return ((1u << width) - 1) * 0x01010101u; }

  template <int Width>
  INLINE Words field(int first_word, int index, int panel) const {
    return words[first_word + index * Width / 8][panel] >> index * Width % 8 & mask(Width);
  }
};

// Calls visit(block) with a null pointer to the type of the format's blocks.
template <class Visit>
void with_code_block(const IntegerFormat& format, const Visit& visit) {
  if (format.max_level > 31) return visit(static_cast<CodeBlock<4, 255>*>(nullptr));
  if (format.max_level > 0) return visit(static_cast<CodeBlock<4, 31>*>(nullptr));
  switch (format.bits) {
    case 2: return visit(static_cast<CodeBlock<2>*>(nullptr));
    case 3: return visit(static_cast<CodeBlock<3>*>(nullptr));
    case 4: return visit(static_cast<CodeBlock<4>*>(nullptr));
    case 5: return visit(static_cast<CodeBlock<5>*>(nullptr));
    case 6: return visit(static_cast<CodeBlock<6>*>(nullptr));
    default: return visit(static_cast<CodeBlock<8>*>(nullptr));
  }
}

// The decoded parameters of one span of a strip.
struct SpanParams {
  Floats scale[kPanels], offset[kPanels];
};

// The sizes and addresses of an INTEGER PackedMatrix.
struct IntegerMatrix {
  static constexpr int kStripLanes = kPanels * kLanes;

  explicit IntegerMatrix(const PackedMatrix& packed)
      : format(packed.integers),
        data(static_cast<char*>(packed.data)),
        num_strips(divide_up(packed.rows, rows_per_strip(packed))),
        num_blocks(divide_up(packed.columns, kCodeBlockColumns)),
        blocks_per_group(format.group_size / kCodeBlockColumns),
        num_groups(divide_up(num_blocks, blocks_per_group)),
        sub_groups_per_group(format.sub_group_size ? format.group_size / format.sub_group_size : 0),
        zero_points_start((1 + format.has_minimums) * kStripLanes * (format.scale_storage == FLOAT32 ? 4 : 2)),
        sub_scales_start(zero_points_start + (format.zero_point < 0) * kStripLanes),
        sub_group_bytes((1 + format.has_minimums) * kStripLanes),
        blocks_start(round_up(sub_scales_start + sub_groups_per_group * sub_group_bytes, sizeof(Words))),
        block_bytes(format.bits * kPanels * sizeof(Words)),
        group_bytes(blocks_start + size_t(blocks_per_group) * block_bytes),
        strip_bytes(size_t(num_groups) * blocks_start + size_t(num_blocks) * block_bytes) {
    with_code_block(format, [&](auto* type) { middle_code = std::remove_pointer_t<decltype(type)>::kMiddleCode; });
    has_offsets = format.has_minimums || format.zero_point != middle_code;
  }

  char* group(int strip, int index) const { return data + strip * strip_bytes + index * group_bytes; }
  template <class Block>
  Block& block(int strip, int index) const {
    return reinterpret_cast<Block*>(group(strip, index / blocks_per_group) + blocks_start)[index % blocks_per_group];
  }

  // Calls visit(group, index) for each block of a strip in order, with the block's index in its group.
  template <class Visit>
  INLINE void for_each_block(int strip, const Visit& visit) const {
    const char* current = group(strip, 0);
    for (int block = 0, index = 0; block < num_blocks; ++block) {
      visit(current, index);
      if (++index == blocks_per_group) {
        index = 0;
        current += group_bytes;
      }
    }
  }

  // Decodes the parameters of one of a group's spans. If the format has sub-groups, each is one span.
  template <bool HasOffsets>
  INLINE SpanParams span_params(const char* group, int span) const {
    SpanParams params = {};
    const auto* sub_scales = reinterpret_cast<const int8_t*>(group + sub_scales_start + span * sub_group_bytes);
    load_floats(group, 0, params.scale);
    if (sub_groups_per_group) {
      UNROLL for (int p = 0; p < kPanels; ++p) params.scale[p] *= load(sub_scales + p * kLanes);
    }
    if constexpr (!HasOffsets) return params;

    const auto* zero_points = reinterpret_cast<const int8_t*>(group + zero_points_start);
    Floats minimums[kPanels] = {};
    if (format.has_minimums) load_floats(group, 1, minimums);
    UNROLL for (int p = 0; p < kPanels; ++p) {
      if (format.has_minimums && sub_groups_per_group) minimums[p] *= load(sub_scales + kStripLanes + p * kLanes);
      const Floats zero_point =
          format.zero_point < 0 ? load(zero_points + p * kLanes) : splat(float(format.zero_point - middle_code));
      params.offset[p] = -fma(zero_point, params.scale[p], minimums[p]);
    }
    return params;
  }

  IntegerFormat format;
  char* data;
  int num_strips, num_blocks, blocks_per_group, num_groups, sub_groups_per_group;
  int zero_points_start, sub_scales_start, sub_group_bytes, blocks_start, block_bytes;  // a start is within a group
  size_t group_bytes, strip_bytes;
  int middle_code;
  bool has_offsets;

 private:
  // Loads a group's scales (0) or minimums (1).
  INLINE void load_floats(const char* group, int index, Floats (&values)[kPanels]) const {
    auto load_panels = [&](const auto* from) __attribute__((always_inline)) {
      UNROLL for (int p = 0; p < kPanels; ++p) values[p] = load(from + index * kStripLanes + p * kLanes);
    };
    if (__builtin_expect(format.scale_storage == FLOAT16, 1)) load_panels(reinterpret_cast<const Float16*>(group));
    else if (format.scale_storage == BFLOAT16) load_panels(reinterpret_cast<const BFloat16*>(group));
    else load_panels(reinterpret_cast<const float*>(group));
  }
};

// Writes the weights of one row of a matrix that is not gated.
void unpack_integer_row(const PackedMatrix& packed, int row, float* out);
