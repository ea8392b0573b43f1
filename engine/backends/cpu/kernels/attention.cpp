// RoPE, the cache write, and causal attention over pages.
//
// Within a page each KV head has its keys as [head_dim][block_size], so that a lane is a position, and then its
// values as [block_size][head_dim]. Keys and values are always read back as stored, a score is summed in dimension
// order and an output in position order, and a position's lane is fixed. Each section of kSection positions has a
// softmax of its own, and sections are merged in order. So a query's result does not depend on which queries share
// its tile, on how its sequence was cut into chunks, or on which thread takes a section.
#include "machine.h"

namespace {

constexpr int kQueries = 6;  // (token, head) pairs that share one read of a KV head
constexpr int kMostSpan = 4;
constexpr int kSection = 256;  // its scores stay in L1, and its keys and values in L2
constexpr int kScoreStride = kSection + (kMostSpan + 1) * kLanes;

// Vectors of positions, or of dimensions, that each of a tile's queries sums at once: all that registers hold.
constexpr int span_for(int queries) { return kRegisters == 32 || queries <= 3 ? kMostSpan : 2; }

struct Range {
  int first, end;

  bool empty() const { return first >= end; }
  Range within(int section) const {
    return {std::max(first, section * kSection), std::min(end, (section + 1) * kSection)};
  }
};

// One query's attention over some positions, before the division. Its weighted sum of values follows it in memory.
struct alignas(Floats) Tally {
  float peak, total;

  static size_t floats(int dim) { return round_up(dim, kLanes) + sizeof(Tally) / sizeof(float); }
  static Tally& at(float* memory, int dim, size_t index) {
    return *reinterpret_cast<Tally*>(memory + index * floats(dim));
  }
  float* values() { return reinterpret_cast<float*>(this + 1); }

  void merge(Tally& next, int dim) {
    const float higher = std::max(peak, next.peak);
    const Floats factors = exp(Floats{peak, next.peak} - higher);
    *this = {higher, total * factors[0] + next.total * factors[1]};
    for (int d = 0; d < dim; d += kLanes) {
      store(values() + d, load(values() + d) * factors[0] + load(next.values() + d) * factors[1]);
    }
  }
};

// How a sum of products is made, kStep terms at a time.
struct InFloat {
  using Scalar = float;
  static constexpr int kStep = 1;

  static INLINE Floats narrow(Floats v) { return v; }
  template <class Row>
  static INLINE Floats operand(const Row& row) {
    return row(0);
  }
  static INLINE Floats add(Floats sum, Floats row, const float* scalar) { return fma(row, splat(*scalar), sum); }
};

#if defined(SIMD_DOT_BFLOAT16)
// Values are rounded before they are stored, so that a read only cuts them short. It is too coarse for scores.
struct InBFloat16 {
  using Scalar = BFloat16;
  static constexpr int kStep = 2;

  static INLINE Floats narrow(Floats v) { return Floats(bfloat16_bits(v) << 16); }
  template <class Row>
  static INLINE Words operand(const Row& row) {
    return pair_up(row(0), row(1));
  }
  static INLINE Floats add(Floats sum, Words operand, const BFloat16* scalars) {
    return dot_bfloat16(sum, operand, splat_word(scalars));
  }
};
#endif

// One KV head of one run, on one thread.
template <class Element, class Mixing>
class Head {
  using Scalar = typename Mixing::Scalar;
  static constexpr int kStep = Mixing::kStep;
  static constexpr size_t kWeightStride = kScoreStride * sizeof(float) / sizeof(Scalar);  // they replace the scores

 public:
  static int most_queries(const Machine& machine, const Attention& op) {
    int tokens = 0, group = 0;
    for (Run run : machine.runs) tokens = std::max(tokens, run.count);
    for (int k = 0; k < op.kv_heads; ++k) group = std::max(group, op.group_starts[k + 1] - op.group_starts[k]);
    return tokens * group;
  }

  static size_t scratch_bytes(int queries, int dim) {
    return sizeof(float) * (kQueries * kScoreStride + (kMostSpan * kLanes + 3 * queries) * Tally::floats(dim));
  }

  Head(const Machine& machine, const Attention& op, int kv_head, Run run, int thread)
      : op_(op), kv_head_(kv_head), run_(run), token_(machine.tokens[run.row]),
        pages_(machine.page_table(token_.chunk, op.cache_group)), dim_(op.head_dim),
        heads_(op.group_starts[op.kv_heads]), first_head_(op.group_starts[kv_head]),
        group_(op.group_starts[kv_head + 1] - first_head_), count_(run.count * group_),
        seen_{sees(0).first, sees(count_ - 1).end}, scores_(machine.scratch[thread].as<float>()),
        gathered_(reinterpret_cast<Element*>(scores_ + kQueries * kScoreStride)),
        queries_(scores_ + kQueries * kScoreStride + kMostSpan * kLanes * round_up(dim_, kLanes)),
        tallies_(queries_ + count_ * Tally::floats(dim_)), merged_(tallies_ + count_ * Tally::floats(dim_)) {}

  void remember() const { remember({token_.position, seen_.end}); }

  // `alone`: the run is its sequence's whole chunk, so nothing else writes this head or has just read it.
  void attend(bool alone) const {
    conclude([&](int section) { return attend_section(section, alone, tallies_); });
  }

  // The same for a run that is alone, in two parts: each section into `tallies`, and then all of them.
  void attend_apart(int section, float* tallies) const { attend_section(section, true, tallies); }
  void join(float* tallies, size_t stride) const {
    conclude([&](int section) { return tallies + section * stride; });
  }

 private:
  int row(int query) const { return run_.row + query / group_; }
  int head(int query) const { return first_head_ + query % group_; }
  Range sees(int query) const {
    int end = token_.position + query / group_ + 1;
    return {std::max(end - op_.window, 0), end};
  }

  Element* page(int position) const {
    size_t index = pages_[position / op_.block_size];
    return static_cast<Element*>(op_.cache) + (index * op_.kv_heads + kv_head_) * 2 * op_.block_size * dim_;
  }

  const float* projection(int row, int head) const {
    return op_.qkv + (size_t(row) * ((1 + op_.gated) * heads_ + 2 * op_.kv_heads) + head) * dim_;
  }

  float* output(int query) const { return op_.out + (size_t(row(query)) * heads_ + head(query)) * dim_; }

  void prefetch(const float* head) const {
    for (int d = 0; d < dim_; d += kLineFloats) __builtin_prefetch(head + d);
  }

  // One head of the fused projection: normalised, scaled, and turned to its position.
  void rotate(int row, int head, const float* gain, float scale, float* __restrict out) const {
    const float* x = projection(row, head);
    if (gain) scale *= inverse_rms(x, dim_, op_.norm_eps);
    for (int d = 0; d < dim_; ++d) out[d] = gain ? x[d] * scale * gain[d] : x[d] * scale;
    turn(out, op_.rope_table + size_t(row) * 2 * op_.pairs, op_.pairs, op_.interleaved);
  }

  void remember(Range positions) const {
    for (int position = positions.first; position < positions.end; ++position) {
      const float* key = projection(run_.row + position - token_.position, heads_ + kv_head_);
      prefetch(key), prefetch(key + op_.kv_heads * dim_);
    }
    for (int position = positions.first; position < positions.end; ++position) {
      const int row = run_.row + position - token_.position, slot = position % op_.block_size;
      Element *keys = page(position), *values = keys + (op_.block_size + slot) * dim_;
      float* key = tallies_;
      rotate(row, heads_ + kv_head_, op_.k_gain, 1, key);
      const float* value = projection(row, heads_ + op_.kv_heads + kv_head_);
      for (int d = 0; d < dim_; d += kLanes) {
        store(values + d, Mixing::narrow(load(value + d, dim_ - d)), dim_ - d);
        store(gathered_ + d, load(key + d, dim_ - d));
      }
      const Element* narrowed = gathered_;
      for (size_t d = 0, dim = dim_, size = op_.block_size; d < dim; ++d) keys[d * size + slot] = narrowed[d];
    }
  }

  // Brings pages into the CPU's cache, several at a time. Plain reads in order are faster than any prefetch instruction
  // within the kernels, because they set the hardware's own prefetcher going.
  void fetch(Range positions) const {
    constexpr int kStreams = 4;
    const int size = op_.block_size, first = positions.first / size, pages = divide_up(positions.end, size) - first;
    const int rounds = divide_up(pages, kStreams);
    const size_t bytes = 2 * size * dim_ * sizeof(Element);
    for (int round = 0; round < rounds; ++round) {
      const volatile char* streams[kStreams];
      UNROLL for (int s = 0; s < kStreams; ++s) {
        streams[s] = reinterpret_cast<char*>(page((first + std::min(round + s * rounds, pages - 1)) * size));
      }
      for (size_t at = 0; at < bytes; at += 64) {
        UNROLL for (int s = 0; s < kStreams; ++s) [[maybe_unused]] char byte = streams[s][at];
      }
    }
  }

  // Merges tallies(section), in order, and writes the outputs.
  template <class Tallies>
  void conclude(const Tallies& tallies) const {
    for (int section = seen_.first / kSection; section * kSection < seen_.end; ++section) {
      float* next = tallies(section);
      for (int query = 0; query < count_; ++query) {
        const Range seen = sees(query);
        Tally &whole = Tally::at(merged_, dim_, query), &part = Tally::at(next, dim_, query);
        if (seen.first / kSection == section) std::memcpy(&whole, &part, Tally::floats(dim_) * sizeof(float));
        else if (!seen.within(section).empty()) whole.merge(part, dim_);
      }
    }
    for (int query = 0; query < count_; ++query) {
      Tally& whole = Tally::at(merged_, dim_, query);
      const float* gate = op_.gated ? projection(row(query), heads_ + 2 * op_.kv_heads + head(query)) : nullptr;
      float *out = output(query), factor = 1 / whole.total;
      for (int d = 0, left = dim_; left > 0; d += kLanes, left -= kLanes) {
        Floats value = load(whole.values() + d) * factor;
        store(out + d, gate ? value * sigmoid(load(gate + d, left)) : value, left);
      }
    }
  }

  float* attend_section(int section, bool alone, float* tallies) const {
    const Range positions = seen_.within(section);
    if (positions.empty()) return tallies;
    for (int query = 0; !rotated_ && query < count_; ++query) {
      prefetch(projection(row(query), head(query))), prefetch(output(query));
    }
    if (alone) {
      if (op_.block_size <= kSection) fetch(positions);
      remember({std::max(positions.first, token_.position), positions.end});
    }
    if (!std::exchange(rotated_, true)) {
      for (int query = 0; query < count_; ++query) {
        rotate(row(query), head(query), op_.q_gain, op_.scale, queries_ + query * dim_);
      }
    }
    for (int first = 0; first < count_; first += kQueries) {
      with_constant<kQueries>(std::min(kQueries, count_ - first), [&](auto size) {
        attend_tile<size.value>(first, section, tallies + first * Tally::floats(dim_));
      });
    }
    return tallies;
  }

  template <int Count>
  __attribute__((noinline)) void attend_tile(int first_query, int section, float* tallies) const {
    constexpr int kSpan = span_for(Count);
    const Range all = Range{sees(first_query).first, sees(first_query + Count - 1).end}.within(section);
    if (all.empty()) return;
    const int base = all.first / kLanes * kLanes;
    for (int position = base; position < all.end; position += kSpan * kLanes) {
      constexpr int kShort = Count * kSpan > 16 ? kSpan / 2 : kSpan;  // if that leaves sums enough to hide latency
      auto some = all.end - position > kShort * kLanes ? &Head::score<Count, kSpan> : &Head::score<Count, kShort>;
      (this->*some)(queries_ + first_query * dim_, position, all.end, scores_ + (position - base));
    }
    for (int i = 0; i < Count; ++i) {
      Tally::at(tallies, dim_, i) = exponentiate(scores_ + i * kScoreStride, {base, all.end}, sees(first_query + i));
    }
    const Scalar* weights = reinterpret_cast<Scalar*>(scores_) + (all.first / kStep * kStep - base);
    int d = 0;
    for (; d + kSpan * kLanes <= dim_; d += kSpan * kLanes) mix<Count, kSpan>(all, weights, d, tallies);
    for (; d < dim_; d += kLanes) mix<Count, 1>(all, weights, d, tallies);
  }

  // The keys of kLanes positions. They are copied together where pages do not hold whole vectors.
  const Element* keys_at(int position, int end, Element* spare) const {
    if (op_.block_size % kLanes == 0) return page(position) + position % op_.block_size;
    for (int lane = 0; lane < kLanes; ++lane) {
      int source = std::clamp(position + lane, seen_.first, end - 1);  // pages before the window may be gone
      const Element* key = page(source) + source % op_.block_size;
      for (int d = 0; d < dim_; ++d) spare[d * kLanes + lane] = key[d * op_.block_size];
    }
    return spare;
  }

  // Scores of Span vectors of positions.
  template <int Count, int Span>
  __attribute__((noinline)) void score(const float* query, int position, int end, float* out) const {
    const int last = (end - 1) / kLanes * kLanes;
    const size_t dim = dim_, step = op_.block_size % kLanes ? kLanes : op_.block_size;
    const Element* keys[Span];
    UNROLL for (int j = 0; j < Span; ++j) {
      keys[j] = keys_at(std::min(position + j * kLanes, last), end, gathered_ + j * kLanes * dim);
    }
    Floats sums[Count][Span] = {};
    _Pragma("GCC unroll 2") for (size_t d = 0; d < dim; ++d, ++query) {
      accumulate<InFloat>(sums, [&](int j, int) { return load(keys[j] + d * step); }, query, dim);
    }
    UNROLL for (int i = 0; i < Count; ++i) {
      UNROLL for (int j = 0; j < Span; ++j) store(out + i * kScoreStride + j * kLanes, sums[i][j]);
    }
  }

  // sums[i][j] += scalars[i * stride] * vector(j, 0) + ..., with whichever side has fewer values held in registers.
  template <class Products, int Count, int Span, class Vector, class Factor>
  static INLINE void accumulate(Floats (&sums)[Count][Span], Vector vector, const Factor* scalars, size_t stride) {
    UNROLL for (int n = 0; n < Count * Span; ++n) {
      int i = Count < Span ? n % Count : n / Span, j = Count < Span ? n / Count : n % Span;
      auto operand = Products::operand([&](int next) { return vector(j, next); });
      sums[i][j] = Products::add(sums[i][j], operand, scalars + i * stride);
    }
  }

  // Turns the scores of `all` into softmax's numerators, 0 where they are not `seen`.
  static Tally exponentiate(float* scores, Range all, Range seen) {
    Floats peaks = splat(-kInfinity), total = {};
    for (int i = 0; i < all.end - all.first; i += kLanes) {
      Floats kept = load(scores + i);
      if (all.first + i < seen.first || all.first + i + kLanes > seen.end) {
        Ints positions = lane_numbers() + (all.first + i);
        kept = positions >= seen.first ? kept : splat(-kInfinity);
        kept = positions < seen.end ? kept : splat(-kInfinity);
        store(scores + i, kept);
      }
      peaks = max(kept, peaks);
    }
    float peak = max_of(peaks);
    for (int i = 0; i < all.end - all.first; i += kLanes) {
      Floats weights = exp(load(scores + i) - peak);
      store_input(reinterpret_cast<Scalar*>(scores) + i, weights);
      total += weights;
    }
    return {peak, sum_of(total)};
  }

  // Span vectors of each query's weighted sum, from dimension d on.
  template <int Count, int Span>
  __attribute__((noinline)) void mix(Range positions, const Scalar* weights, int d, float* tallies) const {
    const int count = Span == 1 ? dim_ - d : kLanes, size = op_.block_size;
    const size_t dim = dim_;
    Floats sums[Count][Span] = {};
    auto values_at = [&](int position) { return page(position) + (size + position % size) * dim + d; };
    auto add = [&](const Element* values, ptrdiff_t step) __attribute__((always_inline)) {
      auto vector = [&](int j, int next) { return load(values + next * step + j * kLanes, count); };
      accumulate<Mixing>(sums, vector, weights, kWeightStride);
      weights += kStep;
    };
    for (int position = positions.first / kStep * kStep, length; position < positions.end; position += length) {
      const Element* values = values_at(std::max(position, positions.first));
      length = std::min(positions.end - position, size - position % size) / kStep * kStep;
      if (kStep == 1 || (length > 0 && position >= positions.first)) {
        _Pragma("GCC unroll 2") for (const Scalar* stop = weights + length; weights < stop; values += kStep * dim) {
          add(values, dim);
        }
      } else {  // a pair in two pages; or half outside the range, where there is no weight and may be no value
        add(values, values_at(std::min(position + 1, positions.end - 1)) - values);
        length = kStep;
      }
    }
    UNROLL for (int i = 0; i < Count; ++i) {
      UNROLL for (int j = 0; j < Span; ++j) store(Tally::at(tallies, dim_, i).values() + d + j * kLanes, sums[i][j]);
    }
  }

  const Attention& op_;
  const int kv_head_;
  const Run run_;
  const Token token_;  // the run's first
  const int32_t* const pages_;
  const int dim_, heads_, first_head_, group_;
  const int count_;   // of queries: each token's heads, token by token
  const Range seen_;  // by any of them
  float* const scores_;
  Element* const gathered_;
  float *const queries_, *const tallies_, *const merged_;
  mutable bool rotated_ = false;
};

template <class Head>
void attend(Machine& machine, const Attention& op) {
  const int queries = Head::most_queries(machine, op), runs = int(machine.runs.size()), heads = op.kv_heads * runs;
  const int sections = divide_up(machine.longest, kSection), threads = machine.threads.count();
  machine.reserve_scratch(Head::scratch_bytes(queries, op.head_dim));
  auto head = [&](int index, int thread) {
    return Head(machine, op, index / runs, machine.runs[index % runs], thread);
  };
  if (runs > machine.step.chunk_count) {  // a run reads what another writes
    machine.threads.run(heads, [&](int index, int thread) { head(index, thread).remember(); });
    machine.threads.run(heads, [&](int index, int thread) { head(index, thread).attend(false); });
  } else if (threads == 1 || sections == 1 || heads >= 8 * threads) {
    machine.threads.run(heads, [&](int index, int thread) { head(index, thread).attend(true); });
  } else {  // too few heads to keep the threads equally busy
    const size_t stride = queries * Tally::floats(op.head_dim);
    machine.shared.reserve(size_t(heads) * sections * stride * sizeof(float));
    float* tallies = machine.shared.as<float>();
    machine.threads.run(heads * sections, [&](int task, int thread) {
      head(task / sections, thread).attend_apart(task % sections, tallies + task * stride);
    });
    machine.threads.run(heads, [&](int index, int thread) {
      head(index, thread).join(tallies + size_t(index) * sections * stride, stride);
    });
  }
}

}  // namespace

void run(Machine& machine, const RopeTable& op) {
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
#if defined(SIMD_DOT_BFLOAT16)
  if constexpr (!kXeon) {
    if (op.may_round && op.storage == FLOAT16) return attend<Head<Float16, InBFloat16>>(machine, op);
  }
#endif
  with_cache_element(op.storage, [&](auto element) { attend<Head<decltype(element), InFloat>>(machine, op); });
}
