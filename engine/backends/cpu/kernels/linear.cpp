// RMSNorm, matrix product, bias, SwiGLU and residual as one op. GEMV is the GEMM with a tile of one token.
#include "matrix.h"

namespace {

constexpr size_t kBandBytes = 256 << 10;  // inputs that stay in L2 while every strip passes over them
// Bytes in flight, for one stream and for each of several. More than a core has room for slows it by a fifth.
constexpr size_t kStreamAhead = 1536, kStreamsAhead = 384;
constexpr size_t kLine = std::min<size_t>(64, kPanels * sizeof(Words));  // what a kernel reads for each prefetch
constexpr int kStreams = 4;  // a core reads memory faster from several places at once

// One job, as tasks that encode its tiles of tokens and tasks that multiply them.
template <class Format>
class Product {
  using Inputs = typename Format::Inputs;
  static constexpr int kDepth = Format::kDepth, kTile = Format::kTile;

 public:
  // The jobs' tasks are dealt to the threads together, so that many small matrices cost no more waits than one.
  static void run(Machine& machine, const Job* jobs, int count) {
    const Matrix<Format> shape(jobs->op.matrix);
    size_t tokens = 0;
    for (int i = 0; i < count; ++i) tokens += jobs[i].tokens;
    machine.shared.reserve(tokens * (shape.blocks * sizeof(Inputs) + sizeof(float)));
    Inputs* inputs = machine.shared.as<Inputs>();
    float* commons = reinterpret_cast<float*>(inputs + tokens * shape.blocks);
    bool can_stream = shape.strips >= kStreams && count * shape.strips >= 4 * kStreams * machine.threads.count();
    std::vector<Product> products;
    products.reserve(count);
    int tiles = 0, tasks = 0;
    for (const Job* job = jobs; job < jobs + count; ++job) {
      products.push_back(Product(*job, inputs, commons, can_stream, tiles, tasks));
      inputs += size_t(job->tokens) * shape.blocks, commons += job->tokens;
      tiles += products.back().tiles_;
      tasks += products.back().tasks();
    }
    auto owner = [&](int Product::*first, int index) -> const Product& {
      return std::partition_point(products.begin() + 1, products.end(), [&](auto& p) { return p.*first <= index; })[-1];
    };
    machine.threads.run(tiles, [&](int tile, int) {
      const Product& product = owner(&Product::tiles_before_, tile);
      product.encode(tile - product.tiles_before_);
    });
    machine.threads.run(tasks, [&](int task, int) {
      const Product& product = owner(&Product::tasks_before_, task);
      product.run_task(task - product.tasks_before_);
    });
  }

 private:
  Product(const Job& job, Inputs* inputs, float* commons, bool can_stream, int tiles_before, int tasks_before)
      : job_(job), op_(job.op), matrix_(op_.matrix), inputs_(inputs), commons_(commons), tokens_(job.tokens),
        tiles_(divide_up(tokens_, kTile)),
        bands_(divide_up(tiles_, std::max(int(kBandBytes / (kTile * matrix_.blocks * sizeof(Inputs))), 4))),
        streams_(can_stream && tokens_ == 1), tiles_before_(tiles_before), tasks_before_(tasks_before) {}

  int tasks() const { return streams_ ? divide_up(matrix_.strips, kStreams) : bands_ * matrix_.strips; }

  void run_task(int task) const {
    if (streams_) return multiply_streams(task, tasks());
    int band = task / matrix_.strips;
    multiply(task % matrix_.strips, int(int64_t(band) * tiles_ / bands_), int(int64_t(band + 1) * tiles_ / bands_));
  }

  // Tiles are as even as can be: a last one of a single token would take nearly as long as a full one.
  int first_token(int tile) const { return tile * (tokens_ / tiles_) + std::min(tile, tokens_ % tiles_); }
  int tile_size(int tile) const { return tokens_ / tiles_ + (tile < tokens_ % tiles_); }

  // A tile's inputs lie block by block, token by token: the order in which they are read.
  Inputs* tile_inputs(int tile) const { return inputs_ + size_t(first_token(tile)) * matrix_.blocks; }

  void encode(int tile) const {
    const int columns = op_.matrix.columns, size = tile_size(tile);
    const float *gain = op_.gain, *mean = op_.matrix.mean;
    for (int t = 0; t < size; ++t) {
      int token = first_token(tile) + t;
      const float* x = op_.x + (job_.rows ? job_.rows[token] : token) * job_.x_stride;
      float factor = op_.norm_eps > 0 ? inverse_rms(x, columns, op_.norm_eps) : 1;
      Inputs* block = tile_inputs(tile) + t;
      Floats common = {};
      for (int first = 0; first < columns; first += kDepth, block += size) {
        Floats values[kDepth / kLanes];
        UNROLL for (int i = 0; i < kDepth / kLanes; ++i) {
          int k = std::min(first + i * kLanes, columns);
          values[i] = load(x + k, columns - k);
          if (gain) values[i] = values[i] * factor * load(gain + k, columns - k);
          if (mean) common = fma(values[i], load(mean + k, columns - k), common);
        }
        Format::encode(*block, values);
      }
      commons_[token] = sum_of(common);
    }
  }

  // One pass streams the strip from memory. Several find it in cache, and fetch the next strip between them.
  void multiply(int strip, int first_tile, int end_tile) const {
    size_t passes = end_tile - first_tile;
    uintptr_t start = reinterpret_cast<uintptr_t>(matrix_.strip(strip));
    Prefetcher ahead{start + (passes == 1 ? kStreamAhead : matrix_.strip_bytes()), (kLine + passes - 1) / passes};
    for (int tile = first_tile; tile < end_tile; ++tile) {
      with_constant<kTile>(tile_size(tile), [&](auto size) { ahead = multiply_tile<size.value>(strip, tile, ahead); });
    }
  }

  // Its line was last in another core's cache.
  INLINE void prefetch_output(int token, int row) const {
    size_t at = token * job_.out_stride + row;
    __builtin_prefetch(op_.out + at, 1);
    if (op_.residual) __builtin_prefetch(op_.residual + at);
  }

  template <int Tokens>
  __attribute__((noinline)) Prefetcher multiply_tile(int strip, int tile, Prefetcher ahead) const {
    Floats sums[Tokens][kPanels] = {};
    const Inputs* x = tile_inputs(tile);
    const int token = first_token(tile), row = strip * matrix_.strip_rows;
    UNROLL for (int t = 0; t < Tokens; ++t) prefetch_output(token + t, row);
    for (const auto *w = matrix_.strip(strip), *end = w + matrix_.blocks; w < end; ++w, x += Tokens) {
      Format::template accumulate<Tokens>(*w, x, sums, ahead);
    }
    Floats results[Tokens][kPanels];  // a copy, because sums stay in registers only while nothing points at them
    UNROLL for (int t = 0; t < Tokens; ++t) results[t][0] = sums[t][0], results[t][1] = sums[t][1];
    finish(results, Tokens, token, row);
    return ahead;
  }

  // One token, and kStreams strips that lie `distance` apart. A stream that runs out repeats the last strip.
  void multiply_streams(int first_strip, int distance) const {
    Floats sums[kStreams][1][kPanels] = {};
    const typename Format::Weights* strips[kStreams];
    UNROLL for (int s = 0; s < kStreams; ++s) {
      int strip = std::min(first_strip + s * distance, matrix_.strips - 1);
      strips[s] = matrix_.strip(strip);
      prefetch_output(0, strip * matrix_.strip_rows);
    }
    for (int block = 0; block < matrix_.blocks; ++block) {
      UNROLL for (int s = 0; s < kStreams; ++s) {
        const auto* w = strips[s] + block;
        Prefetcher ahead{reinterpret_cast<uintptr_t>(w) + kStreamsAhead, kLine};
        Format::template accumulate<1>(*w, inputs_ + block, sums[s], ahead);
      }
    }
    UNROLL for (int s = 0; s < kStreams; ++s) {
      Floats results[1][kPanels] = {{sums[s][0][0], sums[s][0][1]}};
      finish(results, 1, 0, (first_strip + s * distance) * matrix_.strip_rows);
    }
  }

  __attribute__((noinline)) void finish(const Floats (*sums)[kPanels], int tokens, int token, int first_row) const {
    const Linear op = op_;
    const int rows = op.matrix.rows;
    const size_t stride = job_.out_stride;
    for (int p = 0, row = first_row; row < std::min(rows, first_row + matrix_.strip_rows); ++p, row += kLanes) {
      int count = rows - row;
      Floats bias = op.bias ? load(op.bias + row, count) : Floats{};
      Floats up_bias = op.bias && op.matrix.gated ? load(op.bias + rows + row, count) : Floats{};
      for (int t = 0; t < tokens; ++t) {
        size_t at = (token + t) * stride + row;
        float common = commons_[token + t];
        Floats y = sums[t][p] + common + bias;
        if (op.matrix.gated) y = y / (1 + exp(-y)) * (sums[t][1] + common + up_bias);
        if (op.residual) y += load(op.residual + at, count);
        store(op.out + at, y, count);
      }
    }
  }

  const Job& job_;
  const Linear& op_;
  Matrix<Format> matrix_;
  Inputs* inputs_;
  float* commons_;  // each token's product with the mean row
  int tokens_, tiles_, bands_;
  bool streams_;
  int tiles_before_, tasks_before_;  // those of earlier jobs
};

}  // namespace

void multiply(Machine& machine, const Job* jobs, int count) {
  if (!count) return;
  with_matrix(jobs->op.matrix, [&](auto matrix) {
    Product<typename decltype(matrix)::Format>::run(machine, jobs, count);
  });
}

void run(Machine& machine, const Linear& op) {
  Job job{op, machine.rows(op.on_logit_rows), size_t(op.matrix.columns), size_t(op.matrix.rows)};
  multiply(machine, &job, 1);
}

void run(Machine& machine, const HeadLinear& op) {
  std::vector<Job> jobs;
  const size_t count = op.count, rows = op.heads->matrix.rows;
  for (size_t head = 0; head < count; ++head) {
    auto [gain, matrix] = op.heads[head];
    Linear linear{op.out + head * rows, op.x + head * op.x_width, gain, nullptr, nullptr, matrix, 0, 0};
    jobs.push_back({linear, machine.rows(false), count * op.x_width, count * rows});
  }
  multiply(machine, jobs.data(), op.count);
}
