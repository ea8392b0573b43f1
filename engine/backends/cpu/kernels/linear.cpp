// RMSNorm, matrix product, bias, SwiGLU and residual as one op. GEMV is the GEMM with a tile of one token.
#include "matrix.h"

namespace {

constexpr size_t kBandBytes = 256 << 10;  // inputs that stay in L2 while every strip passes over them
constexpr size_t kStreamAhead = 4 << 10;  // enough bytes in flight to cover the memory's latency

template <class Format>
class Product {
  using Inputs = typename Format::Inputs;
  static constexpr int kDepth = Format::kDepth, kTile = Format::kTile;

 public:
  Product(Machine& machine, const Linear& op, Matrix<Format> matrix, int tokens)
      : machine_(machine), op_(op), matrix_(matrix), tokens_(tokens), tiles_(divide_up(tokens, kTile)) {
    machine.shared.reserve(size_t(tokens) * matrix.blocks * sizeof(Inputs));
    inputs_ = machine.shared.as<Inputs>();
  }

  void run() const {
    machine_.threads.run(tiles_, [this](int tile, int) { encode(tile); });
    int band_tiles = std::max(int(kBandBytes / (kTile * matrix_.blocks * sizeof(Inputs))), 4);
    int bands = divide_up(tiles_, band_tiles);
    machine_.threads.run(bands * matrix_.strips, [this, bands](int task, int) {
      int band = task / matrix_.strips;
      multiply(task % matrix_.strips, int(int64_t(band) * tiles_ / bands), int(int64_t(band + 1) * tiles_ / bands));
    });
  }

 private:
  int tile_size(int tile) const { return std::min(kTile, tokens_ - tile * kTile); }

  // A tile's inputs lie block by block, token by token: the order in which they are read.
  Inputs* tile_inputs(int tile) const { return inputs_ + size_t(tile) * kTile * matrix_.blocks; }

  void encode(int tile) const {
    const int columns = op_.matrix.columns, size = tile_size(tile);
    const float* gain = op_.gain;
    for (int t = 0; t < size; ++t) {
      const float* x = op_.x + size_t(tile * kTile + t) * columns;
      float factor = op_.norm_eps > 0 ? inverse_rms(x, columns, op_.norm_eps) : 1;
      Inputs* block = tile_inputs(tile) + t;
      for (int first = 0; first < columns; first += kDepth, block += size) {
        Floats values[kDepth / kLanes];
        UNROLL for (int i = 0; i < kDepth / kLanes; ++i) {
          int k = std::min(first + i * kLanes, columns);
          values[i] = load(x + k, columns - k);
          if (gain) values[i] = values[i] * factor * load(gain + k, columns - k);
        }
        Format::encode(*block, values);
      }
    }
  }

  // One pass streams the strip from memory. Several find it in cache, and fetch the next strip between them.
  void multiply(int strip, int first_tile, int end_tile) const {
    size_t passes = end_tile - first_tile;
    uintptr_t start = reinterpret_cast<uintptr_t>(matrix_.strip(strip));
    size_t line = std::min<size_t>(64, kPanels * sizeof(Words));
    Prefetcher ahead{start + (passes == 1 ? kStreamAhead : matrix_.strip_bytes()), (line + passes - 1) / passes};
    for (int tile = first_tile; tile < end_tile; ++tile) {
      with_constant<kTile>(tile_size(tile), [&](auto size) { ahead = multiply_tile<size.value>(strip, tile, ahead); });
    }
  }

  template <int Tokens>
  __attribute__((noinline)) Prefetcher multiply_tile(int strip, int tile, Prefetcher ahead) const {
    Floats sums[Tokens][kPanels] = {};
    const Inputs* x = tile_inputs(tile);
    for (const auto *w = matrix_.strip(strip), *end = w + matrix_.blocks; w < end; ++w, x += Tokens) {
      Format::template accumulate<Tokens>(*w, x, sums, ahead);
    }
    Floats results[Tokens][kPanels];  // a copy, because sums stay in registers only while nothing points at them
    UNROLL for (int t = 0; t < Tokens; ++t) results[t][0] = sums[t][0], results[t][1] = sums[t][1];
    finish(results, Tokens, tile * kTile, strip * matrix_.strip_rows);
    return ahead;
  }

  __attribute__((noinline)) void finish(const Floats (*sums)[kPanels], int tokens, int token, int first_row) const {
    const Linear op = op_;
    const int rows = op.matrix.rows;
    for (int p = 0, row = first_row; row < std::min(rows, first_row + matrix_.strip_rows); ++p, row += kLanes) {
      int count = rows - row;
      Floats bias = op.bias ? load(op.bias + row, count) : Floats{};
      Floats up_bias = op.bias && op.matrix.gated ? load(op.bias + rows + row, count) : Floats{};
      for (int t = 0; t < tokens; ++t) {
        size_t at = size_t(token + t) * rows + row;
        Floats y = sums[t][p] + bias;
        if (op.matrix.gated) y = y / (1 + exp(-y)) * (sums[t][1] + up_bias);
        if (op.residual) y += load(op.residual + at, count);
        store(op.out + at, y, count);
      }
    }
  }

  Machine& machine_;
  const Linear& op_;
  Matrix<Format> matrix_;
  int tokens_, tiles_;
  Inputs* inputs_;
};

}  // namespace

void run(Machine& machine, const Linear& op) {
  int tokens = int(op.on_logit_rows ? machine.logit_rows.size() : machine.tokens.size());
  with_matrix(op.matrix, [&](auto matrix) { Product(machine, op, matrix, tokens).run(); });
}
