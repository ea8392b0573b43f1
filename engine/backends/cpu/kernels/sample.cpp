// Samples a token for each request, by the steps that SampleRequest in program/step.py lists. A request is one task.
//
// A task copies its row of logits, pads it to whole vectors, and turns it in place into weights in [0, 1], which are
// unnormalised probabilities. Min-p, top-k and top-p each raise a threshold below which a weight is dropped. The
// threshold is found by bisection, so nothing is sorted. The row is divided into blocks whose maxima are kept, which
// lets each pass skip the many blocks that lie wholly below the threshold.
#include "context.h"

namespace {

class Sampler {
  // A block is summed in float, and the blocks' sums are added in double. The size is an estimate: smaller blocks are
  // skipped more often, but need more horizontal reductions.
  static constexpr int kBlockSize = 16 * kLanes;

 public:
  static size_t scratch_bytes(int vocab_size) {
    return (2 * round_up(vocab_size, kLanes) + divide_up(vocab_size, kBlockSize)) * sizeof(float);
  }

  Sampler(const SampleRequest& request, const float* logits, int vocab_size, const Scratch& scratch)
      : request_(request),
        size_(round_up(vocab_size, kLanes)),
        values_(scratch.as<float>()),
        output_counts_(scratch.as<int>() + size_),
        block_max_(values_ + 2 * size_) {
    float* padding = std::copy_n(logits, vocab_size, values_);
    std::fill(padding, values_ + size_, -kInfinity);
  }

  int sample() {
    if (request_.allowed) apply_mask();
    for (int i = 0; i < request_.bias_count; ++i) values_[request_.bias_tokens[i]] += request_.bias_values[i];
    if (request_.repetition_penalty != 1 || request_.presence_penalty != 0 || request_.frequency_penalty != 0) {
      apply_penalties();
    }
    const float max_logit = transform_and_find_max([](Floats logits) { return logits; });
    if (request_.allowed && max_logit == -kInfinity) return first_allowed_token();
    if (request_.temperature == 0 || !std::isfinite(max_logit)) return argmax(max_logit);

    float inverse_temperature = 1 / request_.temperature;
    transform_and_find_max([&](Floats logits) { return exp((logits - max_logit) * inverse_temperature); });
    auto count = [](Floats) { return splat(1); };
    auto mass = [](Floats weights) { return weights; };
    float threshold = std::max(request_.min_p, std::numeric_limits<float>::min());
    if (request_.top_k > 0) threshold = raise_threshold(threshold, request_.top_k, count);
    if (request_.top_p < 1) threshold = raise_threshold(threshold, request_.top_p * sum_kept(threshold, mass), mass);
    return inverse_cdf(threshold, request_.uniform * sum_kept(threshold, mass));
  }

 private:
  // Returns the bits of the mask from `token` to the end of its byte.
  uint32_t mask_bits_from(int token) const {
    return token / 8 < request_.allowed_bytes ? uint8_t(request_.allowed[token / 8]) >> token % 8 : 0;
  }

  void apply_mask() {
    const Words lane_bits = (Words{} + 1) << Words(lane_indices());
    for (int i = 0; i < size_; i += kLanes) {
      uint32_t mask = mask_bits_from(i) | mask_bits_from(i + 8) << 8;
      store(values_ + i, (lane_bits & mask) != 0 ? load(values_ + i) : splat(-kInfinity));
    }
  }

  int first_allowed_token() const {
    for (int token = 0; token < size_; ++token) {
      if (mask_bits_from(token) & 1) return token;
    }
    return 0;
  }

  void apply_penalties() {
    const int32_t *tokens = request_.tokens, *end = tokens + request_.length;
    for (auto token = tokens; token < end; ++token) output_counts_[*token] = 0;
    for (auto token = tokens + request_.prompt_length; token < end; ++token) ++output_counts_[*token];
    for (auto token = tokens; token < end; ++token) {
      int count = std::exchange(output_counts_[*token], -1);  // -1 marks a token that has been penalised
      if (count < 0) continue;
      float& logit = values_[*token];
      logit = logit > 0 ? logit / request_.repetition_penalty : logit * request_.repetition_penalty;
      if (count > 0) logit -= request_.frequency_penalty * float(count) + request_.presence_penalty;
    }
  }

  // Transforms every value in place, records each block's maximum, and returns the overall maximum.
  template <class Transform>
  float transform_and_find_max(Transform transform) const {
    float overall_max = -kInfinity;
    for (int first = 0; first < size_; first += kBlockSize) {
      Floats lane_max = splat(-kInfinity);
      for (int i = first, end = std::min(first + kBlockSize, size_); i < end; i += kLanes) {
        Floats transformed = transform(load(values_ + i));
        store(values_ + i, transformed);
        lane_max = max(transformed, lane_max);
      }
      block_max_[first / kBlockSize] = reduce_max(lane_max);
      overall_max = std::max(overall_max, block_max_[first / kBlockSize]);
    }
    return overall_max;
  }

  // Returns the first token whose logit is `max_logit`, or 0 if every logit is NaN.
  int argmax(float max_logit) const {
    float* last_block = block_max_ + divide_up(size_, kBlockSize) - 1;
    const int block = int(std::find(block_max_, last_block, max_logit) - block_max_);
    const int token = int(std::find(values_ + block * kBlockSize, values_ + size_, max_logit) - values_);
    return token < size_ ? token : 0;
  }

  // Returns the sum of measure(weight) over the weights that reach `threshold`, in the block that starts at `first`.
  template <class Measure>
  float sum_kept_in_block(int first, float threshold, Measure measure) const {
    if (block_max_[first / kBlockSize] < threshold) return 0;
    Floats sum = {};
    for (int i = first; i < std::min(first + kBlockSize, size_); i += kLanes) {
      Floats weights = load(values_ + i);
      sum += weights >= threshold ? measure(weights) : Floats{};
    }
    return reduce_sum(sum);
  }

  template <class Measure>
  double sum_kept(float threshold, Measure measure) const {
    double sum = 0;
    for (int first = 0; first < size_; first += kBlockSize) sum += sum_kept_in_block(first, threshold, measure);
    return sum;
  }

  // Returns the highest threshold at which sum_kept is still at least `needed`. Positive floats are ordered like their
  // bit patterns, so the bisection runs over those.
  template <class Measure>
  float raise_threshold(float threshold, double needed, Measure measure) const {
    const float max_weight = 1;
    uint32_t low = load_as<uint32_t>(&threshold);
    uint32_t high = load_as<uint32_t>(&max_weight) + 1;
    while (high - low > 1) {
      uint32_t middle = low + (high - low) / 2;
      if (sum_kept(load_as<float>(&middle), measure) >= needed) low = middle;
      else high = middle;
    }
    return load_as<float>(&low);
  }

  // Returns the kept token at which the cumulative weight passes `target`: it finds the block, and then the token.
  int inverse_cdf(float threshold, double target) const {
    int token = 0;
    for (int first = 0; first < size_; first += kBlockSize) {
      float mass = sum_kept_in_block(first, threshold, [](Floats weights) { return weights; });
      if (mass > 0) token = first;
      if (mass > target) break;
      target -= mass;
    }
    int chosen = 0;
    for (int end = std::min(token + kBlockSize, size_); token < end && target >= 0; ++token) {
      if (values_[token] >= threshold) {
        chosen = token;
        target -= values_[token];
      }
    }
    return chosen;
  }

  const SampleRequest& request_;
  const int size_;            // the vocabulary, padded to whole vectors
  float* const values_;       // logits, and then weights
  int* const output_counts_;  // only the entries of the request's tokens are initialised
  float* const block_max_;
};

}  // namespace

void run(Context& context, const Sample& op) {
  context.reserve_thread_scratch(Sampler::scratch_bytes(op.vocab_size));
  context.threads.parallel_for(context.step.sample_request_count, [&](int index, int thread) {
    SampleRequest& request = context.step.sample_requests[index];
    const float* logits = op.logits + size_t(request.row) * op.vocab_size;
    int token = Sampler(request, logits, op.vocab_size, context.thread_scratch[thread]).sample();
    request.token = std::min(token, op.vocab_size - 1);
  });
}
