// RMSNorm, matrix product, bias, SwiGLU and residual as one op. GEMV is the GEMM with a tile of one token.
#include "tiled.h"

namespace {

// Inputs that stay in L2 while every strip passes over them. A core with AMX has 2 MB of it.
template <class Format>
constexpr size_t kBandBytes = kTiled<Format> ? 1 << 20 : 256 << 10;
// Bytes in flight, for one stream and for each of several. More than a core has room for slows it by a fifth.
constexpr size_t kStreamAhead = kDeepQueues || kXeon ? 4096 : kWide ? 384 : 1536, kStreamsAhead = kXeon ? 4096 : 384;
constexpr size_t kLine = std::min<size_t>(64, kPanels * sizeof(Words));  // what a kernel reads for each prefetch
constexpr int kStreams = 4;
constexpr bool kStreamsPay = !kWide || kXeon;  // a core reads memory faster from several places, but for Zen 4 and 5
constexpr size_t kPassesToOpen = 5;  // fewer over one strip do not repay the opening of its blocks

template <class Format, class = void>
constexpr bool kOpens = false;
template <class Format>
constexpr bool kOpens<Format, std::void_t<typename Format::Opened>> = true;

size_t total_tokens(const Job* jobs, int count) {
  size_t tokens = 0;
  for (int i = 0; i < count; ++i) tokens += jobs[i].tokens;
  return tokens;
}

// One job, as tasks that encode its tiles of tokens and tasks that multiply them.
template <class Format>
class Product {
  using Inputs = typename Format::Inputs;
  static constexpr int kDepth = Format::kDepth, kTile = Format::kTile;

 public:
  // The jobs' tasks are dealt to the threads together, so that many small matrices cost no more waits than one.
  static void run(Machine& machine, const Job* jobs, int count) {
    const Matrix<Format> shape(jobs->op.matrix);
    const size_t tokens = total_tokens(jobs, count);
    const size_t room = tokens * shape.blocks + (kTiled<Format> ? kTile : 0);  // a last tile is read whole
    machine.shared.reserve(room * sizeof(Inputs) + tokens * sizeof(float));
    if constexpr (kOpens<Format>) machine.reserve_scratch(shape.blocks * sizeof(typename Format::Opened));
    Inputs* inputs = machine.shared.as<Inputs>();
    float* commons = reinterpret_cast<float*>(inputs + room);
    std::fill(inputs + tokens * shape.blocks, inputs + room, Inputs{});
    bool can_stream = kStreamsPay && !kTiled<Format> && shape.strips >= kStreams &&
                      count * shape.strips >= 4 * kStreams * machine.threads.count();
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
    machine.threads.run(tasks, [&](int task, int thread) {
      const Product& product = owner(&Product::tasks_before_, task);
      product.run_task(task - product.tasks_before_, machine.scratch[thread]);
    });
  }

 private:
  Product(const Job& job, Inputs* inputs, float* commons, bool can_stream, int tiles_before, int tasks_before)
      : job_(job), op_(job.op), matrix_(op_.matrix), inputs_(inputs), commons_(commons), tokens_(job.tokens),
        tiles_(divide_up(tokens_, kTile)),
        bands_(divide_up(tiles_, std::max(int(kBandBytes<Format> / (kTile * matrix_.blocks * sizeof(Inputs))), 4))),
        streams_(can_stream && tokens_ == 1), tiles_before_(tiles_before), tasks_before_(tasks_before) {}

  int tasks() const { return streams_ ? divide_up(matrix_.strips, kStreams) : bands_ * matrix_.strips; }

  void run_task(int task, const Scratch& scratch) const {
    int band = task / matrix_.strips, strip = task % matrix_.strips;
    auto first_tile = [&](int64_t index) { return int(index * tiles_ / bands_); };
    if constexpr (kTiled<Format>) multiply_tiled(strip, first_tile(band), first_tile(band + 1), scratch);
    else if (streams_) multiply_streams(task, tasks());
    else multiply(strip, first_tile(band), first_tile(band + 1), scratch);
  }

  // Tiles are as even as can be: a last one of a single token would take nearly as long as a full one.
  int first_token(int tile) const { return tile * (tokens_ / tiles_) + std::min(tile, tokens_ % tiles_); }
  int tile_size(int tile) const { return tokens_ / tiles_ + (tile < tokens_ % tiles_); }

  // A tile's inputs lie block by block, token by token: the order in which they are read.
  Inputs* tile_inputs(int tile) const { return inputs_ + size_t(first_token(tile)) * matrix_.blocks; }

  const float* input(int token) const { return op_.x + (job_.rows ? job_.rows[token] : token) * job_.x_stride; }

  void encode(int tile) const {
    const int columns = op_.matrix.columns, size = tile_size(tile);
    const float *gain = op_.gain, *mean = op_.matrix.mean;
    for (int t = 0; t < size; ++t) {
      int token = first_token(tile) + t;
      const float *x = input(token), *next = input(std::min(token + 1, tokens_ - 1));
      float factor = op_.norm_eps > 0 ? inverse_rms(x, columns, op_.norm_eps) : 1;
      Inputs* block = tile_inputs(tile) + t;
      Floats common = {};
      for (int first = 0; first < columns; first += kDepth, block += size) {
        __builtin_prefetch(block + 1, 1);  // for the next token
        Floats values[kDepth / kLanes];
        UNROLL for (int i = 0; i < kDepth / kLanes; ++i) {
          int k = std::min(first + i * kLanes, columns);
          if (i * kLanes % kLineFloats == 0) __builtin_prefetch(next + k);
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
  void multiply(int strip, int first_tile, int end_tile, [[maybe_unused]] const Scratch& scratch) const {
    size_t passes = end_tile - first_tile;
    const auto* weights = matrix_.strip(strip);
    uintptr_t start = reinterpret_cast<uintptr_t>(weights);
    Prefetcher ahead{start + (passes == 1 ? kStreamAhead : matrix_.strip_bytes()), (kLine + passes - 1) / passes};
    auto pass_over = [&](const auto* blocks) {
      for (int tile = first_tile; tile < end_tile; ++tile) {
        with_constant<kTile>(tile_size(tile), [&](auto size) {
          ahead = multiply_tile<size.value>(blocks, strip, tile, ahead);
        });
      }
    };
    if constexpr (kOpens<Format>) {
      if (passes >= kPassesToOpen) return pass_over(open(strip, scratch));
    }
    pass_over(weights);
  }

  // A strip's blocks, opened if the format has a way to.
  auto open(int strip, [[maybe_unused]] const Scratch& scratch) const {
    if constexpr (kOpens<Format>) {
      auto* opened = scratch.as<typename Format::Opened>();
      const auto* weights = matrix_.strip(strip);
      for (int block = 0; block < matrix_.blocks; ++block) Format::open(weights[block], opened[block]);
      return opened;
    } else {
      return matrix_.strip(strip);
    }
  }

  void multiply_tiled(int strip, int first_tile, int end_tile, const Scratch& scratch) const {
    const uintptr_t next_strip = reinterpret_cast<uintptr_t>(matrix_.strip(strip + 1));
    Fetcher ahead(next_strip, matrix_.strip_bytes(), size_t(end_tile - first_tile) * matrix_.blocks);
    const auto* blocks = open(strip, scratch);
    const typename Format::Registers registers;
    for (int tile = first_tile; tile < end_tile; ++tile) {
      const int token = first_token(tile), tokens = tile_size(tile), row = strip * matrix_.strip_rows;
      for (int t = 0; t < tokens; ++t) prefetch_output(token + t, row);
      Floats sums[kTile][kPanels];
      Format::multiply(blocks, matrix_.blocks, tile_inputs(tile), tokens, sums, ahead);
      finish(sums, tokens, token, row);
    }
  }

  // Its lines were last in another core's cache.
  INLINE void prefetch_output(int token, int row) const {
    UNROLL for (int i = 0; i < kPanels * kLanes; i += kLineFloats) {
      size_t at = token * job_.out_stride + row + (i < matrix_.strip_rows ? i : 0);
      __builtin_prefetch(op_.out + at, 1);
      if (op_.residual) __builtin_prefetch(op_.residual + at);
    }
  }

  template <int Tokens, class Block>
  __attribute__((noinline)) Prefetcher multiply_tile(const Block* w, int strip, int tile, Prefetcher ahead) const {
    Floats sums[Tokens][kPanels] = {};
    const Inputs* x = tile_inputs(tile);
    const int token = first_token(tile), row = strip * matrix_.strip_rows;
    UNROLL for (int t = 0; t < Tokens; ++t) prefetch_output(token + t, row);
    for (const Block* end = w + matrix_.blocks; w < end; ++w, x += Tokens) {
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
    using Format = typename decltype(matrix)::Format;
#if defined(SIMD_AMX)
    if constexpr (kHasTiled<Format>) {
      bool enough = total_tokens(jobs, count) >= size_t(count) * Tiled<Format>::kFewestTokens;
      if (enough && amx::granted()) return Product<Tiled<Format>>::run(machine, jobs, count);
    }
#endif
    Product<Format>::run(machine, jobs, count);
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
