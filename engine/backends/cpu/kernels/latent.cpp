// MLA in its absorbed form: all heads of a token read the same cached rows, as keys and again as values.
//
// A lane is a query, which is one head of one token, so nothing is summed across lanes. Rows are widened once for
// a tile of queries, and their elements are broadcast. The softmax is online, but it rescales only at positions
// that are multiples of kSegment, and each kSpan positions are summed apart and then merged in order. A position
// that a query does not see adds exactly nothing. So a query's result depends neither on the others in its tile nor
// on whether its spans went to one thread or to several.
#include "machine.h"

namespace {

constexpr int kVectors = 2, kTileQueries = kVectors * kLanes;
constexpr int kRows = kRegisters == 32 ? 12 : 6;  // positions, or dimensions, that are summed at once
constexpr int kSegment = 96;                      // positions whose widened rows stay in L2
constexpr int kSpan = 4 * kSegment;
constexpr int kMostSplitTasks = 2048;  // each keeps a Partial
constexpr float kNoPeak = -1e30f;      // finite, so that it can be subtracted from itself

using Lanes = Floats[kVectors];

int rope_dim(const MLAAttention& op) { return 2 * op.pairs; }
int row_dim(const MLAAttention& op) { return op.latent_dim + rope_dim(op); }

template <class To, class From>
void convert(To* to, const From* from, int count, float scale = 1) {
  for (int i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i) * scale, count - i);
}

// A window layer's row: the latent as Float8, a scale for each group of it, and the RoPE part as BFloat16.
struct PackedRow {
  static int bytes(const MLAAttention& op) { return rope_offset(op) + rope_dim(op) * int(sizeof(BFloat16)); }
  static int rope_offset(const MLAAttention& op) { return op.latent_dim + op.latent_dim / op.group * int(sizeof(float)); }

  static void write(const MLAAttention& op, char* row, float* values) {
    for (int first = 0; first < op.latent_dim; first += op.group) {
      float peak = op.peak_floor, *group = values + first;
      for (int i = 0; i < op.group; ++i) peak = std::max(peak, std::abs(group[i]));
      float scale = peak / kMostFloat8;
      for (int i = 0; i < op.group; ++i) group[i] /= scale;
      std::memcpy(row + op.latent_dim + first / op.group * sizeof scale, &scale, sizeof scale);
    }
    convert(reinterpret_cast<Float8*>(row), values, op.latent_dim);
    convert(reinterpret_cast<BFloat16*>(row + rope_offset(op)), values + op.latent_dim, rope_dim(op));
  }

  static void read(const MLAAttention& op, const char* row, float* values) {
    for (int first = 0; first < op.latent_dim; first += op.group) {
      float scale = load_as<float>(row + op.latent_dim + first / op.group * sizeof scale);
      convert(values + first, reinterpret_cast<const Float8*>(row) + first, op.group, scale);
    }
    convert(values + op.latent_dim, reinterpret_cast<const BFloat16*>(row + rope_offset(op)), rope_dim(op));
  }
};

// One sequence's pages in one layer. Each holds its tokens' rows one after the other.
class Cache {
 public:
  Cache(const Machine& machine, const MLAAttention& op, const Chunk* chunk)
      : op_(op), pages_(machine.page_table(chunk, op.cache_group)), row_bytes_(engine_latent_width(&op)) {
    if (op.storage != UINT8) with_cache_element(op.storage, [&](auto element) { row_bytes_ *= sizeof element; });
  }

  // Uses up `values`.
  void write(int position, float* values) const {
    char* row = at(position);
    if (op_.storage == UINT8) return PackedRow::write(op_, row, values);
    with_cache_element(op_.storage, [&](auto element) {
      convert(reinterpret_cast<decltype(element)*>(row), values, row_dim(op_));
    });
  }

  void read(int position, float* values) const {
    const char* row = at(position);
    if (op_.storage == UINT8) return PackedRow::read(op_, row, values);
    with_cache_element(op_.storage, [&](auto element) {
      convert(values, reinterpret_cast<const decltype(element)*>(row), row_dim(op_));
    });
  }

  void prefetch(int position) const {
    const char* row = at(position);
    for (size_t offset = 0; offset < row_bytes_; offset += 64) __builtin_prefetch(row + offset, 0, 2);
  }

 private:
  char* at(int position) const {
    size_t page = pages_[position / op_.block_size];
    return static_cast<char*>(op_.cache) + (page * op_.block_size + position % op_.block_size) * row_bytes_;
  }

  const MLAAttention& op_;
  const int32_t* const pages_;
  size_t row_bytes_;
};

// A tile's softmax over some positions, not yet divided by its total.
class Partial {
 public:
  static size_t size(const MLAAttention& op) { return 2 + round_up(op.latent_dim, kRows); }  // in Lanes

  Partial(const MLAAttention& op, Lanes* memory) : peak(memory[0]), total(memory[1]), sums(memory + 2), op_(op) {}

  void clear() const {
    std::memset(static_cast<void*>(total), 0, (size(op_) - 1) * sizeof(Lanes));
    for (Floats& lanes : peak) lanes = splat(kNoPeak);
  }

  void merge(const Partial& later) const {
    for (int v = 0; v < kVectors; ++v) {
      Floats both = max(peak[v], later.peak[v]), own = exp(peak[v] - both), other = exp(later.peak[v] - both);
      peak[v] = both;
      total[v] = fma(later.total[v], other, total[v] * own);
      for (int d = 0; d < op_.latent_dim; ++d) sums[d][v] = fma(later.sums[d][v], other, sums[d][v] * own);
    }
  }

  Lanes &peak, &total;
  Lanes* const sums;  // for each dimension

 private:
  const MLAAttention& op_;
};

// Up to kTileQueries consecutive queries of one sequence. Query q is head q % heads of the step's row q / heads.
struct Tile {
  const Chunk* chunk;
  size_t query;
  int count;
  int first, end;  // the positions that any of them sees
  int tasks_before;

  int first_span() const { return first / kSpan; }
  int spans() const { return divide_up(end, kSpan) - first_span(); }
};

// A tile, on one thread.
class Attender {
 public:
  // An odd number of cache lines, so that one column of all rows spreads over the sets of L1.
  static size_t row_stride(const MLAAttention& op) { return (divide_up(row_dim(op) + kRows, 16) | 1) * 16; }
  static size_t scratch_bytes(const MLAAttention& op) {
    return (2 * Partial::size(op) + row_dim(op) + kSegment) * sizeof(Lanes) + kSegment * row_stride(op) * sizeof(float);
  }

  Attender(const Machine& machine, const MLAAttention& op, const Tile& tile, int thread)
      : whole(op, machine.scratch[thread].as<Lanes>()),
        part(op, machine.scratch[thread].as<Lanes>() + Partial::size(op)),
        machine_(machine), op_(op), cache_(machine, op, tile.chunk), tile_(tile), stride_(row_stride(op)),
        queries_(machine.scratch[thread].as<Lanes>() + 2 * Partial::size(op)), weights_(queries_ + row_dim(op)),
        rows_(reinterpret_cast<float*>(weights_ + kSegment)) {}

  // Spare lanes repeat the last query.
  void load_queries() {
    for (int lane = 0; lane < kTileQueries; ++lane) {
      size_t query = tile_.query + std::min(lane, tile_.count - 1), row = query / op_.heads;
      float* key = std::copy_n(op_.absorbed + query * op_.latent_dim, op_.latent_dim, rows_);
      std::copy_n(op_.queries + (query + 1) * op_.query_dim - rope_dim(op_), rope_dim(op_), key);
      turn(key, op_.rope_table + row * rope_dim(op_), op_.pairs, op_.interleaved);
      float* column = reinterpret_cast<float*>(queries_) + lane;
      for (int d = 0, dim = row_dim(op_); d < dim; ++d) column[d * kTileQueries] = rows_[d] * op_.scale;
      last_[lane / kLanes][lane % kLanes] = machine_.tokens[row].position;
    }
  }

  void attend(int span, const Partial& into) const {
    into.clear();
    for (int base = span * kSpan; base < (span + 1) * kSpan; base += kSegment) {
      int first = std::max(base, tile_.first), end = std::min(base + kSegment, tile_.end);
      if (first >= end) continue;
      tile_.count > kLanes ? attend_segment<kVectors>(first, end, into) : attend_segment<1>(first, end, into);
    }
  }

  void finish() const {
    for (int lane = 0; lane < tile_.count; ++lane) {
      const float* column = reinterpret_cast<const float*>(whole.sums) + lane;
      float factor = 1 / whole.total[lane / kLanes][lane % kLanes];
      float* out = op_.out + (tile_.query + lane) * op_.latent_dim;
      for (int d = 0; d < op_.latent_dim; ++d) out[d] = column[d * kTileQueries] * factor;
    }
  }

  const Partial whole, part;

 private:
  template <int Vectors>
  void attend_segment(int first, int end, const Partial& into) const {
    const int count = end - first;
    for (int done = 0; done < count; done += kRows) {
      for (int i = done; i < done + kRows; ++i) {
        float* row = rows_ + i * stride_;
        cache_.read(std::min(first + i, end - 1), row);
        std::fill_n(row + row_dim(op_), kRows, 0.f);
        cache_.prefetch(std::min(first + i + kRows, tile_.end - 1));
      }
      accumulate<Vectors>(weights_ + done, nullptr, queries_, row_dim(op_), rows_ + done * stride_, 1, stride_);
    }
    Lanes kept;
    for (int v = 0; v < Vectors; ++v) kept[v] = exponentiate(v, first, count, into);
    for (int d = 0; d < op_.latent_dim; d += kRows) {
      accumulate<Vectors>(into.sums + d, kept, weights_, count, rows_ + d, stride_, 1);
    }
  }

  // Turns one vector's scores into softmax's numerators. Returns the factor of all that was summed before.
  Floats exponentiate(int v, int first, int count, const Partial& into) const {
    Floats peak = into.peak[v];
    for (int i = 0; i < count; ++i) {
      Ints age = last_[v] - (first + i);
      weights_[i][v] = Words(age) < uint32_t(op_.window) ? weights_[i][v] : splat(-kInfinity);
      peak = max(weights_[i][v], peak);
    }
    Floats kept = exp(into.peak[v] - peak), total = into.total[v] * kept;
    for (int i = 0; i < count; ++i) total += weights_[i][v] = exp(weights_[i][v] - peak);
    into.peak[v] = peak;
    into.total[v] = total;
    return kept;
  }

  // out[r] = out[r] * kept + the sum over k of lanes[k] * scalars[k * step + r * apart], for kRows values of r.
  template <int Vectors>
  static __attribute__((noinline)) void accumulate(Lanes* out, const Floats* kept, const Lanes* lanes, int count,
                                                   const float* scalars, size_t step, size_t apart) {
    Floats sums[kRows][Vectors];
    UNROLL for (int n = 0; n < kRows * Vectors; ++n) {
      sums[n / Vectors][n % Vectors] = kept ? out[n / Vectors][n % Vectors] * kept[n % Vectors] : Floats{};
    }
    for (const Lanes* end = lanes + count; lanes < end; ++lanes, scalars += step) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        Floats scalar = splat(scalars[r * apart]);
        UNROLL for (int v = 0; v < Vectors; ++v) settle(sums[r][v] = fma((*lanes)[v], scalar, sums[r][v]));
      }
    }
    UNROLL for (int n = 0; n < kRows * Vectors; ++n) out[n / Vectors][n % Vectors] = sums[n / Vectors][n % Vectors];
  }

  const Machine& machine_;
  const MLAAttention& op_;
  const Cache cache_;
  const Tile& tile_;
  const size_t stride_;
  Lanes *const queries_, *const weights_;
  float* const rows_;
  Ints last_[kVectors] = {};  // each query's own position
};

void remember(const Machine& machine, const MLAAttention& op, int row, float* values) {
  const float* x = op.row + size_t(row) * row_dim(op);
  float factor = inverse_rms(x, op.latent_dim, op.norm_eps);
  for (int d = 0; d < row_dim(op); ++d) values[d] = d < op.latent_dim ? x[d] * factor * op.gain[d] : x[d];
  turn(values + op.latent_dim, op.rope_table + size_t(row) * rope_dim(op), op.pairs, op.interleaved);
  Cache(machine, op, machine.tokens[row].chunk).write(machine.tokens[row].position, values);
}

// Returns them with the number of spans that they have in all.
std::pair<std::vector<Tile>, int64_t> cut_into_tiles(const Machine& machine, const MLAAttention& op) {
  std::vector<Tile> tiles;
  int64_t spans = 0;
  for (size_t query = 0; query < machine.tokens.size() * op.heads; query += tiles.back().count) {
    auto [chunk, position] = machine.tokens[query / op.heads];
    int count = int(std::min<size_t>(kTileQueries, size_t(chunk->stop - position) * op.heads - query % op.heads));
    int end = machine.tokens[(query + count - 1) / op.heads].position + 1;
    tiles.push_back({chunk, query, count, std::max(position + 1 - op.window, 0), end, int(spans)});
    spans += tiles.back().spans();
  }
  return {std::move(tiles), spans};
}

}  // namespace

int32_t engine_latent_width(const MLAAttention* op) { return op->storage == UINT8 ? PackedRow::bytes(*op) : row_dim(*op); }

void run(Machine& machine, const MLAAttention& op) {
  machine.reserve_scratch(Attender::scratch_bytes(op));
  machine.threads.run(machine.rows(false), [&](int row, int thread) {
    remember(machine, op, row, machine.scratch[thread].as<float>());
  });
  const auto cut = cut_into_tiles(machine, op);
  const std::vector<Tile>& tiles = cut.first;
  const int threads = machine.threads.count();
  // A few long tiles cannot keep all threads busy, so each of their spans is a task.
  const bool split = threads > 1 && int(tiles.size()) < 8 * threads && cut.second <= kMostSplitTasks;
  auto of_task = [&](int task) { return Partial(op, machine.shared.as<Lanes>() + task * Partial::size(op)); };
  if (split) {
    machine.shared.reserve(cut.second * Partial::size(op) * sizeof(Lanes));
    machine.threads.run(int(cut.second), [&](int task, int thread) {
      auto begun = [&](const Tile& tile) { return tile.tasks_before <= task; };
      const Tile& tile = std::partition_point(tiles.begin(), tiles.end(), begun)[-1];
      Attender attender(machine, op, tile, thread);
      attender.load_queries();
      attender.attend(tile.first_span() + task - tile.tasks_before, of_task(task));
    });
  }
  machine.threads.run(int(tiles.size()), [&](int index, int thread) {
    const Tile& tile = tiles[index];
    Attender attender(machine, op, tile, thread);
    if (!split) attender.load_queries();
    attender.whole.clear();
    for (int i = 0; i < tile.spans(); ++i) {
      if (!split) attender.attend(tile.first_span() + i, attender.part);
      attender.whole.merge(split ? of_task(tile.tasks_before + i) : attender.part);
    }
    attender.finish();
  });
}
