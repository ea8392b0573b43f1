// RoPE, the cache write, and causal attention over pages.
//
// Within a page each KV head has its keys as [head_dim][block_size], so that a lane is a position, and then its
// values as [block_size][head_dim]. Keys and values are always read back as stored, a score is summed in dimension
// order and an output in position order, and a position's lane is fixed. So a query's result does not depend on
// which queries share its tile, or on how its sequence was cut into chunks.
#include "machine.h"

namespace {

constexpr int kQueries = 6;  // (token, head) pairs that share one read of a KV head
constexpr int kMostSpan = 4;
constexpr int kValuesAhead = 32;  // positions

// Vectors of positions, or of dimensions, that each of a tile's queries sums at once: all that registers hold.
constexpr int span_for(int queries) { return kRegisters == 32 || queries <= 3 ? kMostSpan : 2; }

// Asks for the cache lines of `Bytes` from an address on.
template <size_t Bytes>
INLINE void prefetch(const void* from) {
  UNROLL for (size_t at = 0; at < Bytes; at += 64) __builtin_prefetch(static_cast<const char*>(from) + at);
}

struct Query {
  int first, end;  // the positions that it sees
  float* out;
};

// One KV head of one sequence, on one thread.
template <class Element>
class Head {
 public:
  static int padded_dim(const Attention& op) { return round_up(op.head_dim, kLanes); }
  static int score_stride(const Machine& machine) { return round_up(machine.longest, kLanes) + (kMostSpan + 1) * kLanes; }
  static size_t scratch_bytes(const Machine& machine, const Attention& op) {
    return sizeof(float) * (kQueries * size_t(score_stride(machine)) + (kQueries + kMostSpan * kLanes) * padded_dim(op));
  }

  Head(const Machine& machine, const Attention& op, int kv_head, Run run, int thread)
      : op_(op), kv_head_(kv_head), run_(run), token_(machine.tokens[run.row]), dim_(op.head_dim),
        heads_(op.group_starts[op.kv_heads]), stride_(score_stride(machine)),
        queries_(machine.scratch[thread].as<float>()), scores_(queries_ + kQueries * padded_dim(op)),
        gathered_(reinterpret_cast<Element*>(scores_ + size_t(kQueries) * stride_)) {}

  void remember() const {
    for (int t = 0; t < run_.count; ++t) {
      int position = token_.position + t, slot = position % op_.block_size;
      Element *keys = page(position), *values = keys + (op_.block_size + slot) * dim_;
      rotate(run_.row + t, heads_ + kv_head_, op_.k_gain, 1, queries_);
      const float* value = projection(run_.row + t, heads_ + op_.kv_heads + kv_head_);
      for (int d = 0; d < dim_; d += kLanes) {
        store(values + d, load(value + d, dim_ - d), dim_ - d);
        store(gathered_ + d, load(queries_ + d, dim_ - d));
      }
      for (int d = 0, block_size = op_.block_size; d < dim_; ++d) keys[d * block_size + slot] = gathered_[d];
    }
  }

  void attend() const {
    int first_head = op_.group_starts[kv_head_], group = op_.group_starts[kv_head_ + 1] - first_head;
    for (int done = 0, total = run_.count * group; done < total; done += kQueries) {
      Query queries[kQueries];
      int count = std::min(kQueries, total - done);
      for (int i = 0; i < count; ++i) {
        int t = (done + i) / group, head = first_head + (done + i) % group, end = token_.position + t + 1;
        rotate(run_.row + t, head, op_.q_gain, 1 / std::sqrt(float(dim_)), queries_ + i * dim_);
        queries[i] = {std::max(end - op_.window, 0), end, op_.out + (size_t(run_.row + t) * heads_ + head) * dim_};
      }
      with_constant<kQueries>(count, [&](auto size) {
        run_.count == 1 && !done ? attend_tile<size.value, true>(queries) : attend_tile<size.value, false>(queries);
      });
    }
    for (int i = 0; op_.gated && i < run_.count * group; ++i) apply_gate(run_.row + i / group, first_head + i % group);
  }

 private:
  Element* page(int position) const {
    size_t index = token_.chunk->pages[position / op_.block_size];
    return static_cast<Element*>(op_.cache) + (index * op_.kv_heads + kv_head_) * 2 * op_.block_size * dim_;
  }

  const float* projection(int row, int head) const {
    return op_.qkv + (size_t(row) * ((1 + op_.gated) * heads_ + 2 * op_.kv_heads) + head) * dim_;
  }

  void apply_gate(int row, int head) const {
    const float* gate = projection(row, heads_ + 2 * op_.kv_heads + head);
    float* out = op_.out + (size_t(row) * heads_ + head) * dim_;
    for (int d = 0, left = dim_; left > 0; d += kLanes, left -= kLanes) {
      store(out + d, load(out + d, left) * sigmoid(load(gate + d, left)), left);
    }
  }

  // One head of the fused projection: normalised, scaled, and turned to its position.
  void rotate(int row, int head, const float* gain, float scale, float* __restrict out) const {
    const float* x = projection(row, head);
    if (gain) scale *= inverse_rms(x, dim_, op_.norm_eps);
    for (int d = 0; d < dim_; ++d) out[d] = gain ? x[d] * scale * gain[d] : x[d] * scale;
    turn(out, op_.angles + size_t(row) * 2 * op_.pairs, op_.pairs, op_.interleaved);
  }

  // A Cold head is not in the CPU's cache, so its keys and values are asked for ahead of their use.
  template <int Count, bool Cold>
  __attribute__((noinline)) void attend_tile(const Query* queries) const {
    constexpr int kSpan = span_for(Count);
    int first = queries[0].first, end = queries[Count - 1].end, base = first / kLanes * kLanes;
    for (int position = base; position < end; position += kSpan * kLanes) {
      score<Count, kSpan, Cold>(position, end, scores_ + (position - base));
    }
    float factors[Count];
    for (int i = 0; i < Count; ++i) factors[i] = 1 / exponentiate(scores_ + i * stride_, base, end, queries[i]);
    const float* weights = scores_ + (first - base);
    int d = 0;
    for (; d + kSpan * kLanes <= dim_; d += kSpan * kLanes) mix<Count, kSpan, Cold>(queries, weights, factors, d);
    for (; d < dim_; d += kLanes) mix<Count, 1, false>(queries, weights, factors, d);
  }

  // The keys of kLanes positions. They are copied together where pages do not hold whole vectors.
  const Element* keys_at(int position, int end, Element* spare) const {
    if (op_.block_size % kLanes == 0) return page(position) + position % op_.block_size;
    for (int lane = 0; lane < kLanes; ++lane) {
      int source = std::min(position + lane, end - 1);
      const Element* key = page(source) + source % op_.block_size;
      for (int d = 0; d < dim_; ++d) spare[d * kLanes + lane] = key[d * op_.block_size];
    }
    return spare;
  }

  // Scores of Span vectors of positions.
  template <int Count, int Span, bool Cold>
  __attribute__((noinline)) void score(int position, int end, float* out) const {
    const int last = (end - 1) / kLanes * kLanes;
    const size_t dim = dim_, step = op_.block_size % kLanes ? kLanes : op_.block_size;
    const Element* keys[Span];
    [[maybe_unused]] const Element* later[Span];
    UNROLL for (int j = 0; j < Span; ++j) {
      keys[j] = keys_at(std::min(position + j * kLanes, last), end, gathered_ + j * kLanes * dim);
      int next = std::min(position + (Span + j) * kLanes, last);
      if constexpr (Cold) later[j] = page(next) + next % op_.block_size * dim;
    }
    Floats sums[Count][Span] = {};
    const float* query = queries_;
    for (size_t d = 0; d < dim; ++d, ++query) {
      if constexpr (Cold) prefetch<Span * kLanes * sizeof(Element)>(later[d % Span] + d / Span * Span * kLanes);
      accumulate(sums, [&](int j) { return load(keys[j] + d * step); }, query, dim);
    }
    UNROLL for (int i = 0; i < Count; ++i) {
      UNROLL for (int j = 0; j < Span; ++j) store(out + i * stride_ + j * kLanes, sums[i][j]);
    }
  }

  // sums[i][j] += scalars[i * stride] * vector(j), with whichever side has fewer values held in registers.
  template <int Count, int Span, class Vector>
  static INLINE void accumulate(Floats (&sums)[Count][Span], Vector vector, const float* scalars, size_t stride) {
    UNROLL for (int n = 0; n < Count * Span; ++n) {
      int i = Count < Span ? n % Count : n / Span, j = Count < Span ? n / Count : n % Span;
      sums[i][j] = fma(vector(j), splat(scalars[i * stride]), sums[i][j]);
    }
  }

  // Turns the scores of positions base to end into softmax's numerators, 0 where unseen, and returns their sum.
  static float exponentiate(float* scores, int base, int end, Query query) {
    Floats peaks = splat(-kInfinity), total = {};
    for (int i = 0; i < end - base; i += kLanes) {
      Floats seen = load(scores + i);
      if (base + i < query.first || base + i + kLanes > query.end) {
        Ints positions = lane_numbers() + (base + i);
        seen = positions >= query.first ? seen : splat(-kInfinity);
        seen = positions < query.end ? seen : splat(-kInfinity);
        store(scores + i, seen);
      }
      peaks = max(seen, peaks);
    }
    float peak = max_of(peaks);
    for (int i = 0; i < end - base; i += kLanes) {
      Floats weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      total += weights;
    }
    return sum_of(total);
  }

  // Span vectors of each output, from dimension d on.
  template <int Count, int Span, bool Cold>
  __attribute__((noinline)) void mix(const Query* queries, const float* weights, const float* factors, int d) const {
    const int end = queries[Count - 1].end, count = Span == 1 ? dim_ - d : kLanes, size = op_.block_size;
    const size_t dim = dim_, stride = stride_;
    Floats sums[Count][Span] = {};
    for (int position = queries[0].first, slot = position % size; position < end; slot = 0) {
      const Element* values = page(position) + (size + slot) * dim + d;
      [[maybe_unused]] const Element* later = Cold ? page(std::min(position + kValuesAhead, end - 1)) + size * dim + d : nullptr;
      int length = std::min(end - position, size - slot);
      for (const float* stop = weights + length; weights < stop; ++weights, values += dim) {
        if constexpr (Cold) prefetch<Span * kLanes * sizeof(Element)>(std::exchange(later, later + dim));
        accumulate(sums, [&](int j) { return load(values + j * kLanes, count); }, weights, stride);
      }
      position += length;
    }
    UNROLL for (int i = 0; i < Count; ++i) {
      UNROLL for (int j = 0; j < Span; ++j) store(queries[i].out + d + j * kLanes, sums[i][j] * factors[i], count);
    }
  }

  const Attention& op_;
  const int kv_head_;
  const Run run_;
  const Token token_;  // the run's first
  const int dim_, heads_, stride_;
  float *const queries_, *const scores_;
  Element* const gathered_;
};

}  // namespace

void run(Machine& machine, const Angles& op) {
  machine.threads.run(int(machine.tokens.size()), [&](int row, int) {
    float* out = op.out + size_t(row) * 2 * op.pairs;
    for (int i = 0; i < op.pairs; ++i) {
      double angle = machine.tokens[row].position * op.frequencies[i];
      out[i] = float(std::cos(angle) * op.magnitude);
      out[op.pairs + i] = float(std::sin(angle) * op.magnitude);
    }
  });
}

void run(Machine& machine, const Attention& op) {
  with_cache_element(op.storage, [&](auto element) {
    using Head = ::Head<decltype(element)>;
    machine.reserve_scratch(Head::scratch_bytes(machine, op));
    int runs = int(machine.runs.size());
    auto for_each_head = [&](const auto& visit) {
      machine.threads.run(op.kv_heads * runs, [&](int task, int thread) {
        visit(Head(machine, op, task / runs, machine.runs[task % runs], thread));
      });
    };
    if (runs == machine.step.chunk_count) {  // no run reads what another writes
      for_each_head([](const Head& head) { head.remember(), head.attend(); });
    } else {
      for_each_head([](const Head& head) { head.remember(); });
      for_each_head([](const Head& head) { head.attend(); });
    }
  });
}
