// The gated delta net, which is the recurrent layer of Qwen3-Next and Qwen3.5. program/ops.py gives its formulas.
//
// Layout. The state after the token at position p is in the page that the page table names for p. A page holds, for
// each key head in turn:
//
//   history   [conv_kernel - 1][channels]          the head's latest inputs of the convolution, oldest first
//   matrices  [values_per_key][key_dim][value_dim] so that a SIMD lane is a dimension of the value
//
// One task takes one key head through one chunk, a token at a time, and updates the state in place. Where the page
// table changes to another page, the state is copied there first, and the old page remains as a snapshot. Every token
// goes through the same code, so the result does not depend on how a sequence is chunked.
#include "context.h"

namespace {

constexpr float kUnitLengthEps = 1e-6f;
constexpr int kValueVectors = 4;  // enough independent sums to hide the latency of an FMA

INLINE Floats silu(Floats x) { return x * sigmoid(x); }

void scale_to_length(float* x, int count, float length) {
  const float factor = length * inverse_rms(x, count, kUnitLengthEps / float(count)) / std::sqrt(float(count));
  for (int i = 0; i < count; ++i) x[i] *= factor;
}

class DeltaNetTask {
 public:
  static int channels_of(const GatedDeltaNet& op) { return 2 * op.key_dim + op.values_per_key * op.value_dim; }

  // `scratch` has room for one head's channels.
  DeltaNetTask(const GatedDeltaNet& op, int head, float* scratch)
      : op_(op),
        head_(head),
        channels_(channels_of(op)),
        values_width_(op.values_per_key * op.value_dim),
        history_floats_(size_t(op.conv_kernel - 1) * channels_),
        state_floats_(history_floats_ + size_t(op.key_dim) * values_width_),
        query_(scratch),
        key_(query_ + op.key_dim),
        values_(key_ + op.key_dim) {}

  void run_chunk(const Chunk& chunk, const int32_t* page_table, int first_row) const {
    auto state_after = [&](int position) {
      return op_.states + page_table[position / op_.block_size] * op_.page_floats + head_ * state_floats_;
    };
    for (int position = chunk.start; position < chunk.stop; ++position) {
      float* state = state_after(position);
      if (position == 0) std::fill_n(state, state_floats_, 0.f);
      else if (state_after(position - 1) != state) std::copy_n(state_after(position - 1), state_floats_, state);
      run_token(state, first_row + position - chunk.start);
    }
  }

 private:
  void run_token(float* state, size_t row) const {
    const int key_dim = op_.key_dim, all_keys = op_.heads * key_dim, all_values = op_.heads * values_width_;
    const float* inputs = op_.qkvz + row * 2 * (all_keys + all_values);
    convolve(inputs, head_ * key_dim, state, 0, key_dim);
    convolve(inputs, all_keys + head_ * key_dim, state, key_dim, key_dim);
    convolve(inputs, 2 * all_keys + head_ * values_width_, state, 2 * key_dim, values_width_);
    scale_to_length(query_, key_dim, 1 / std::sqrt(float(key_dim)));
    scale_to_length(key_, key_dim, 1);

    const int num_value_heads = op_.heads * op_.values_per_key;
    const float* gates = op_.gates + row * 2 * num_value_heads;
    for (int i = 0; i < op_.values_per_key; ++i) {
      const int value_head = head_ * op_.values_per_key + i;
      const float a = gates[num_value_heads + value_head] + op_.decay_biases[value_head];
      const float softplus = std::max(a, 0.f) + std::log1p(std::exp(-std::abs(a)));
      const float decay = std::exp(-op_.decay_rates[value_head] * softplus);
      const float beta = 1 / (1 + std::exp(-gates[value_head]));
      float* matrix = state + history_floats_ + size_t(i) * key_dim * op_.value_dim;
      float* out = op_.out + row * all_values + value_head * op_.value_dim;
      const float* value = values_ + i * op_.value_dim;
      int d = 0;
      for (; d + kValueVectors * kLanes <= op_.value_dim; d += kValueVectors * kLanes) {
        update<kValueVectors>(matrix + d, value + d, decay, beta, out + d, kLanes);
      }
      for (; d < op_.value_dim; d += kLanes) update<1>(matrix + d, value + d, decay, beta, out + d, op_.value_dim - d);
      normalise_and_gate(out, inputs + 2 * all_keys + all_values + value_head * op_.value_dim);
    }
  }

  // Convolves `count` channels, which start at `column` in the row of inputs and at `channel` among the head's own.
  // The results go to the scratch, and the inputs into the history.
  void convolve(const float* inputs, int column, float* history, int channel, int count) const {
    const size_t all_channels = size_t(op_.heads) * channels_;
    for (int i = 0; i < count; i += kLanes) {
      const int remaining = count - i;
      Floats sum = {};
      for (int tap = 0; tap < op_.conv_kernel; ++tap) {
        const size_t slot = size_t(tap) * channels_ + channel + i;
        const Floats x = load(tap + 1 < op_.conv_kernel ? history + slot : inputs + column + i, remaining);
        sum = fma(x, load(op_.conv_weights + tap * all_channels + column + i, remaining), sum);
        if (tap > 0) store(history + slot - channels_, x, remaining);
      }
      store(query_ + channel + i, silu(sum), remaining);
    }
  }

  // Applies the delta rule to Vectors * kLanes columns of one value head's matrix. Each vector has `lanes` valid lanes.
  template <int Vectors>
  INLINE void update(float* matrix, const float* value, float decay, float beta, float* out, int lanes) const {
    const size_t key_dim = op_.key_dim, stride = op_.value_dim;
    Floats recalled[Vectors] = {}, delta[Vectors], result[Vectors] = {};
    for (size_t k = 0; k < key_dim; ++k) {
      UNROLL for (int j = 0; j < Vectors; ++j) {
        recalled[j] = fma(load(matrix + k * stride + j * kLanes, lanes), splat(key_[k]), recalled[j]);
      }
    }
    UNROLL for (int j = 0; j < Vectors; ++j) delta[j] = (load(value + j * kLanes, lanes) - recalled[j] * decay) * beta;
    for (size_t k = 0; k < key_dim; ++k) {
      const Floats key = splat(key_[k]), query = splat(query_[k]);
      UNROLL for (int j = 0; j < Vectors; ++j) {
        float* entry = matrix + k * stride + j * kLanes;
        const Floats updated = fma(key, delta[j], load(entry, lanes) * decay);
        store(entry, updated, lanes);
        result[j] = fma(updated, query, result[j]);
      }
    }
    UNROLL for (int j = 0; j < Vectors; ++j) store(out + j * kLanes, result[j], lanes);
  }

  void normalise_and_gate(float* out, const float* z) const {
    const float norm_factor = inverse_rms(out, op_.value_dim, op_.norm_eps);
    for (int d = 0, remaining = op_.value_dim; remaining > 0; d += kLanes, remaining -= kLanes) {
      const Floats normalised = load(out + d, remaining) * norm_factor * load(op_.gain + d, remaining);
      store(out + d, normalised * silu(load(z + d, remaining)), remaining);
    }
  }

  const GatedDeltaNet& op_;
  const int head_, channels_, values_width_;
  const size_t history_floats_, state_floats_;
  float *const query_, *const key_, *const values_;  // after the convolution
};

}  // namespace

void run(Context& context, const GatedDeltaNet& op) {
  context.reserve_thread_scratch(DeltaNetTask::channels_of(op) * sizeof(float));
  context.threads.parallel_for(context.step.chunk_count * op.heads, [&](int task, int thread) {
    const int chunk_index = task / op.heads;
    const Chunk* chunk = context.step.chunks + chunk_index;
    DeltaNetTask(op, task % op.heads, context.thread_scratch[thread].as<float>())
        .run_chunk(*chunk, context.page_table(chunk, op.cache_group), context.chunk_first_rows[chunk_index]);
  });
}
