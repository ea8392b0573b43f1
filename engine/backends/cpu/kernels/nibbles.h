// How wint4 stores its codes. In each lane, a word holds 8 columns: the first four in its bytes' low nibbles, and the
// other four in the high nibbles. So a shift and a mask give a byte for each of four neighbouring columns.
#pragma once

#include "context.h"

// Returns the position of column k's nibble in its word.
constexpr int nibble_offset(int k) { return k % 4 * 8 + k % 8 / 4 * 4; }

// Returns a byte for each of the four columns from k on.
INLINE Words four_nibbles(Words word, int k) { return word >> nibble_offset(k) & 0x0f0f0f0fu; }
