// How wint8 and wint6 store their codes, for some consecutive columns of a strip. In each lane:
//
//   wint8  a word holds 4 columns, one in each byte
//   wint6  three words hold 16 columns: 12 in the low six bits of their bytes, and 4 spread over the top two bits
#pragma once

#include "formats.h"

template <int Bits>
struct SymmetricCodes {
  static constexpr int kColumns = Bits == 8 ? 8 : 16;
  static constexpr float kMaxCode = (1 << (Bits - 1)) - 1;
  static constexpr int kOffset = Bits == 8 ? kWeightByteOffset : 1 << (Bits - 1);  // added to a code to store it

  Words words[kColumns * Bits / 32][kPanels];

  // Returns a byte for each of the four columns from k on, in panel p. The bytes include kOffset.
  INLINE Words bytes(int k, int p) const {
    if constexpr (Bits == 6) {
      if (k < 12) return words[k / 4][p] & 0x3f3f3f3fu;
      return (words[0][p] >> 6 & 0x03030303u) | (words[1][p] >> 4 & 0x0c0c0c0cu) | (words[2][p] >> 2 & 0x30303030u);
    } else {
      return words[k / 4][p];
    }
  }

  // Returns the code of one weight.
  int code(int k, int panel, int lane) const { return int8_t((bytes(k / 4 * 4, panel)[lane] >> k % 4 * 8) - kOffset); }

  // Rounds and stores one panel, given a vector for each column.
  INLINE void pack(int panel, const Floats* columns, Floats inverse_scale) {
    UNROLL for (int first = 0; first < kColumns; first += 4) {
      Words word = {};
      UNROLL for (int k = 0; k < 4; ++k) {
        const Ints code = round_to_ints(clamp(columns[first + k] * inverse_scale, -kMaxCode, kMaxCode));
        word |= (Words(code + kOffset) & 0xffu) << 8 * k;
      }
      if (Bits == 8 || first < 12) {
        words[first / 4][panel] = word;
      } else {
        for (int i = 0; i < 3; ++i) words[i][panel] |= word << (6 - 2 * i) & 0xc0c0c0c0u;
      }
    }
  }
};

// Stores the rows' scales as fp16, and returns the reciprocals of what was stored.
INLINE Floats store_scales(Float16* to, Floats scales) {
  // A scale that is subnormal in fp16 is made to round up, because the nearest fp16 could be much smaller.
  store(to, ((scales > 0) & (scales < 0x1p-14f)) ? scales + 0x1p-25f : scales);
  return reciprocal_or_zero(load(to));
}
