// The packed layout of a matrix that the checkpoint has quantised already. It keeps the checkpoint's codes and scales.
// IntegerFormat in program/weights.py gives the formula for a weight.
//
// As in formats.h, the matrix is divided into strips of two panels, and a SIMD lane is a row. A strip holds the
// parameters of all of its groups, and then its codes in blocks of 32 columns. The parameters of one group are:
//
//   scales    [panel][lane], in the format's scale_storage
//   minimums  the same, if the format has them
//   bytes     the zero points, and then each sub-group's scales and minimums, as far as the format has them. Each takes
//             one byte for each panel, and a lane's word holds four consecutive bytes.
//
// A kernel first decodes a strip's parameters into one scale and one offset for each "span", which is 16 or 32 columns,
// so that weight = code * scale + offset. The inner loops then depend only on the width of the codes.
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
  static constexpr int kMaxCode = MaxLevel ? MaxLevel : (1 << Bits) - 1;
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
  explicit IntegerMatrix(const PackedMatrix& packed)
      : format(packed.integers),
        data(static_cast<char*>(packed.data)),
        num_strips(divide_up(packed.rows, rows_per_strip(packed))),
        num_blocks(divide_up(packed.columns, kCodeBlockColumns)),
        num_groups(divide_up(packed.columns, format.group_size)),
        sub_groups_per_group(format.sub_group_size ? format.group_size / format.sub_group_size : 0),
        float_bytes((1 + format.has_minimums) * kPanels * kLanes * (format.scale_storage == FLOAT32 ? 4 : 2)),
        group_bytes(float_bytes + divide_up(sub_scale_byte(sub_groups_per_group), 4) * sizeof(Words)),
        parameter_bytes((num_groups * group_bytes + 63) / 64 * 64),
        strip_bytes(parameter_bytes + size_t(num_blocks) * format.bits * kPanels * sizeof(Words)) {}

  char* group(int strip, int index) const { return data + strip * strip_bytes + index * group_bytes; }
  template <class Block>
  Block* blocks(int strip) const {
    return reinterpret_cast<Block*>(group(strip, 0) + parameter_bytes);
  }

  // Returns the index, among a group's bytes, of a sub-group's scale in panel 0. Its minimum is kPanels further on.
  int sub_scale_byte(int sub_group) const {
    return kPanels * ((format.zero_point < 0) + sub_group * (1 + format.has_minimums));
  }

  // Calls visit(index, params) for each span of a strip, in order.
  template <class Visit>
  INLINE void for_each_span(int strip, int span_columns, const Visit& visit) const {
    with_element_type(format.scale_storage, [&](auto element) {
      const IntegerMatrix matrix = *this;  // a copy, which the compiler knows that `visit` does not change
      const int num_spans = num_blocks * (kCodeBlockColumns / span_columns);
      const int spans_per_group = format.group_size / span_columns;
      for (int index = 0, span = 0; index < matrix.num_groups; ++index) {
        const auto* floats = reinterpret_cast<const decltype(element)*>(matrix.group(strip, index));
        const int end_span = std::min(span + spans_per_group, num_spans);
        matrix.decode_group(floats, span, end_span, visit);
        span = end_span;
      }
    });
  }

  IntegerFormat format;
  char* data;
  int num_strips, num_blocks, num_groups, sub_groups_per_group;
  size_t float_bytes, group_bytes, parameter_bytes, strip_bytes;

 private:
  // If the format has sub-groups, each is one span.
  template <class Element, class Visit>
  INLINE void decode_group(const Element* floats, int first_span, int end_span, const Visit& visit) const {
    const Words* bytes = reinterpret_cast<const Words*>(reinterpret_cast<const char*>(floats) + float_bytes);
    auto signed_byte = [&](int i) { return to_floats(Ints(bytes[i / 4] << (24 - i % 4 * 8)) >> 24); };
    SpanParams whole_group;
    Floats minimums[kPanels] = {};
    UNROLL for (int p = 0; p < kPanels; ++p) {
      Floats zero_point = format.zero_point < 0 ? to_floats(Ints(bytes[0] >> 8 * p & 255u)) : splat(format.zero_point);
      whole_group.scale[p] = load(floats + p * kLanes);
      whole_group.offset[p] = -zero_point * whole_group.scale[p];
      if (format.has_minimums) minimums[p] = load(floats + (kPanels + p) * kLanes);
    }
    for (int span = first_span; span < end_span; ++span) {
      SpanParams params = whole_group;
      UNROLL for (int p = 0; p < kPanels; ++p) {
        Floats minimum = minimums[p];
        if (sub_groups_per_group) {
          const int byte = sub_scale_byte(span - first_span) + p;
          params.scale[p] *= signed_byte(byte);
          params.offset[p] *= signed_byte(byte);
          if (format.has_minimums) minimum *= signed_byte(byte + kPanels);
        }
        params.offset[p] -= minimum;
      }
      visit(span, params);
    }
  }
};

// Writes the weights of one row of a matrix that is not gated.
void unpack_integer_row(const PackedMatrix& packed, int row, float* out);
