// The GEMM for a quantised checkpoint's matrices: their stored codes times 8-bit inputs. It has linear.cpp's two loops.
//
// Each 32 inputs of a token are rounded to bytes with one scale. For each span of a strip, an output then gains
//
//   (codes . input bytes) * scale * input scale + offset * (the sum of the rounded inputs)
//
// The dot product is an exact integer, so the result does not depend on how the codes are read. A single token reads
// the packed codes. For more tokens, a strip's codes are first expanded to one byte each.
#include "epilogue.h"
#include "integer_matrix.h"

namespace {

constexpr int kIntegerTileTokens = 6;  // their 12 integer accumulators fit in AVX2's 16 registers
// These two are estimates, which follow those in linear.cpp.
constexpr size_t kIntegerTileGroupBytes = 256 << 10;
constexpr size_t kIntegerPrefetchDistance = 2048;

struct InputBlock {
  int8_t codes[kCodeBlockColumns];
  float scale;
  float half_sums[2], sum;  // of the rounded inputs, for spans of 16 and of 32 columns
};

// A CodeBlock with a byte for each code.
template <int MaxCode, int SpanColumns>
struct ExpandedBlock {
  static constexpr int kMaxCode = MaxCode, kSpanColumns = SpanColumns;
  Words quads[kQuadsPerBlock][kPanels];

  INLINE Words quad(int index, int panel, const uint8_t*) const { return quads[index][panel]; }
};

// The narrow K-quants share the kernels of the 6-bit one, which keeps the build short.
template <class Block>
using ExpandedFormOf = ExpandedBlock<Block::kSpanColumns == 16 ? 63 : Block::kMaxCode, Block::kSpanColumns>;

// Consecutive tokens of one GEMM, whose inputs are encoded as [block][token].
struct InputTile {
  const Gemm* gemm;
  int first_token, num_tokens;
  InputBlock* inputs;
};

void encode_token(const InputTile& tile, int index) {
  const Linear& op = tile.gemm->op;
  const int columns = op.matrix.columns;
  const int32_t* order = op.matrix.integers.column_order;
  const float* x = tile.gemm->input_row(tile.first_token + index);
  const float norm_factor = op.norm_eps > 0 ? inverse_rms(x, columns, op.norm_eps) : 1;
  InputBlock* block = tile.inputs + index;
  for (int first = 0; first < columns; first += kCodeBlockColumns, block += tile.num_tokens) {
    Floats values[kCodeBlockColumns / kLanes], lane_absmax = splat(1e-20f);
    UNROLL for (int i = 0; i < kCodeBlockColumns / kLanes; ++i) {
      const int k = std::min(first + i * kLanes, columns);
      auto load_columns = [&](const float* row) {
        if (!order) return load(row + k, columns - k);
        Floats gathered = {};
        for (int lane = 0; lane < std::min(kLanes, columns - k); ++lane) gathered[lane] = row[order[k + lane]];
        return gathered;
      };
      values[i] = op.gain ? load_columns(x) * norm_factor * load_columns(op.gain) : load_columns(x);
      lane_absmax = max(abs(values[i]), lane_absmax);
    }
    const float absmax = reduce_max(lane_absmax);
    const Ints lane_totals = quantize_to_int8<kCodeBlockColumns / kLanes>(block->codes, values, 127 / absmax);
    const int total = butterfly_sum(lane_totals)[0];
    int first_half = 0;
    for (int k = 0; k < kCodeBlockColumns / 2; ++k) first_half += block->codes[k];
    block->scale = absmax / 127;
    block->half_sums[0] = float(first_half) * block->scale;
    block->half_sums[1] = float(total - first_half) * block->scale;
    block->sum = float(total) * block->scale;
  }
}

// Computes the dot products of one span's codes with each token's input bytes.
template <int Tokens, class Block>
INLINE void dot_span(const Block& block, int first_quad, const InputBlock* x, const uint8_t* levels,
                     Ints (&dots)[Tokens][kPanels]) {
  // Only VNNI multiplies a full unsigned byte safely. Elsewhere such a code is multiplied as two digits of four bits.
  constexpr bool kTwoDigits = Block::kMaxCode > 127 && (kInt16Accumulators || kWeightByteOffset == 0);
  constexpr int kMaxFactor = kTwoDigits ? 15 : Block::kMaxCode, kSpanQuads = Block::kSpanColumns / 4;
  // A 16-bit accumulator takes two products from each quad, and has to be widened before it can overflow.
  constexpr int kRunQuads = kInt16Accumulators ? std::min(32767 / (2 * kMaxFactor * 127), kSpanQuads) : kSpanQuads;
  static_assert(kSpanQuads % kRunQuads == 0);
  UNROLL for (int shift = 0; shift <= 4 * kTwoDigits; shift += 4) {
    UNROLL for (int first = first_quad; first < first_quad + kSpanQuads; first += kRunQuads) {
      Ints run[Tokens][kPanels] = {};
      UNROLL for (int quad = first; quad < first + kRunQuads; ++quad) {
        Words codes[kPanels];
        UNROLL for (int p = 0; p < kPanels; ++p) {
          codes[p] = block.quad(quad, p, levels);
          if constexpr (kTwoDigits) codes[p] = codes[p] >> shift & 0x0f0f0f0fu;
          if constexpr (Tokens > 1) pin_to_register(codes[p]);
        }
        UNROLL for (int t = 0; t < Tokens; ++t) {
          const Words inputs = splat_word(x[t].codes + 4 * quad);
          UNROLL for (int p = 0; p < kPanels; ++p) pin_to_register(run[t][p] = dot_bytes(run[t][p], codes[p], inputs));
        }
      }
      UNROLL for (int t = 0; t < Tokens; ++t) {
        UNROLL for (int p = 0; p < kPanels; ++p) dots[t][p] += Ints(Words(widen_accumulator(run[t][p])) << shift);
      }
    }
  }
}

// Multiplies one strip by one tile. With each block, it prefetches `prefetch_bytes` from `prefetch_address` onwards.
template <int Tokens, class Block>
__attribute__((noinline)) void multiply_integer_tile(const Block* block, const SpanParams* params,
                                                     const InputTile& tile, int strip, uintptr_t prefetch_address,
                                                     size_t prefetch_bytes) {
  constexpr int kSpans = kCodeBlockColumns / Block::kSpanColumns;
  const PackedMatrix& matrix = tile.gemm->op.matrix;
  const uint8_t* levels = matrix.integers.levels;
  const InputBlock* x = tile.inputs;
  Floats sums[Tokens][kPanels] = {};
  for (const Block* end = block + divide_up(matrix.columns, kCodeBlockColumns); block < end; ++block, x += Tokens) {
    for (size_t offset = 0; offset < prefetch_bytes; offset += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address + offset), 0, Prefetcher::kLocality);
    }
    prefetch_address += prefetch_bytes;
    UNROLL for (int span = 0; span < kSpans; ++span, ++params) {
      Ints dots[Tokens][kPanels] = {};
      dot_span<Tokens>(*block, span * Block::kSpanColumns / 4, x, levels, dots);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Floats input_sum = splat(kSpans == 1 ? x[t].sum : x[t].half_sums[span]);
        UNROLL for (int p = 0; p < kPanels; ++p) {
          const Floats with_offset = fma(params->offset[p], input_sum, sums[t][p]);
          sums[t][p] = fma(to_floats(dots[t][p]), params->scale[p] * x[t].scale, with_offset);
        }
      }
    }
  }
  Floats results[Tokens][kPanels];  // a copy, because `sums` stays in registers only while nothing points at it
  UNROLL for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int p = 0; p < kPanels; ++p) results[t][p] = sums[t][p];
  }
  finish_outputs(*tile.gemm, results, Tokens, tile.first_token, strip * rows_per_strip(matrix), nullptr);
}

__attribute__((noinline)) void decode_parameters(const IntegerMatrix& matrix, int strip, int span_columns,
                                                 SpanParams* params) {
  matrix.for_each_span(strip, span_columns, [=](int span, const SpanParams& value) { params[span] = value; });
}

// Multiplies one strip by several tiles of one GEMM. The scratch holds the strip's SpanParams and expanded codes.
template <class Block>
void multiply_integer_strip(const InputTile* tiles, int num_tiles, int strip, const Scratch& scratch) {
  const IntegerMatrix matrix(tiles->gemm->op.matrix);
  const Block* blocks = matrix.blocks<Block>(strip);
  SpanParams* params = scratch.as<SpanParams>();
  decode_parameters(matrix, strip, Block::kSpanColumns, params);

  if (num_tiles == 1 && tiles->num_tokens == 1) {
    // The prefetches advance a little faster than the codes, and so also cover the next strip's parameters.
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(blocks) + kIntegerPrefetchDistance;
    return multiply_integer_tile<1>(blocks, params, *tiles, strip, ahead, matrix.strip_bytes / matrix.num_blocks);
  }
  auto* expanded = reinterpret_cast<ExpandedFormOf<Block>*>(params + 2 * matrix.num_blocks);
  for (int block = 0; block < matrix.num_blocks; ++block) {
    UNROLL for (int quad = 0; quad < kQuadsPerBlock; ++quad) {
      UNROLL for (int p = 0; p < kPanels; ++p) {
        expanded[block].quads[quad][p] = blocks[block].quad(quad, p, matrix.format.levels);
      }
    }
  }
  // The prefetches of the next strip are spread over all tiles.
  const size_t prefetch_bytes = matrix.strip_bytes / matrix.num_blocks / num_tiles + 1;
  uintptr_t next_strip = reinterpret_cast<uintptr_t>(matrix.group(strip + 1, 0));
  for (const InputTile* tile = tiles; tile < tiles + num_tiles; ++tile) {
    with_constant<kIntegerTileTokens>(tile->num_tokens, [&](auto size) {
      multiply_integer_tile<size.value>(expanded, params, *tile, strip, next_strip, prefetch_bytes);
    });
    next_strip += prefetch_bytes * matrix.num_blocks;
  }
}

}  // namespace

void grouped_integer_gemm(Context& context, const Gemm* gemms, int num_gemms) {
  const IntegerMatrix shape(gemms->op.matrix);
  const size_t token_bytes = shape.num_blocks * sizeof(InputBlock);
  size_t num_tokens = 0;
  for (int i = 0; i < num_gemms; ++i) num_tokens += gemms[i].num_tokens;
  context.shared_scratch.reserve(num_tokens * token_bytes);
  context.reserve_thread_scratch(shape.num_blocks * (2 * sizeof(SpanParams) + sizeof(CodeBlock<8>)));

  // A tile group is consecutive tiles of one GEMM, whose inputs fit in the L2 cache together.
  const int max_group_tiles = std::max(int(kIntegerTileGroupBytes / (kIntegerTileTokens * token_bytes)), 4);
  std::vector<InputTile> tiles;
  std::vector<int> group_starts;
  InputBlock* inputs = context.shared_scratch.as<InputBlock>();
  for (const Gemm* gemm = gemms; gemm < gemms + num_gemms; ++gemm) {
    const int num_tiles = divide_up(gemm->num_tokens, kIntegerTileTokens);
    const int tiles_per_group = num_tiles ? divide_up(num_tiles, divide_up(num_tiles, max_group_tiles)) : 1;
    auto first_token_of = [&](int64_t tile) { return int(tile * gemm->num_tokens / num_tiles); };
    for (int tile = 0; tile < num_tiles; ++tile) {
      if (tile % tiles_per_group == 0) group_starts.push_back(int(tiles.size()));
      tiles.push_back({gemm, first_token_of(tile), first_token_of(tile + 1) - first_token_of(tile), inputs});
      inputs += size_t(tiles.back().num_tokens) * shape.num_blocks;
    }
  }
  const int num_groups = int(group_starts.size());
  group_starts.push_back(int(tiles.size()));

  context.threads.parallel_for(int(tiles.size()), [&](int tile, int) {
    for (int token = 0; token < tiles[tile].num_tokens; ++token) encode_token(tiles[tile], token);
  });
  with_code_block(shape.format, [&](auto* type) {
    context.threads.parallel_for(num_groups * shape.num_strips, [&](int task, int thread) {
      const int group = task / shape.num_strips, first_tile = group_starts[group];
      multiply_integer_strip<std::remove_pointer_t<decltype(type)>>(
          &tiles[first_tile], group_starts[group + 1] - first_tile, task % shape.num_strips,
          context.thread_scratch[thread]);
    });
  });
}
