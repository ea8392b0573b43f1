// Chooses each sequence's next token, by the steps that program/step.py lists.
#include "machine.h"

namespace {

// One draw's working copy of its logits, padded to whole vectors.
class Sampler {
  static constexpr int kStretch = 16 * kLanes;  // summed in float; stretches add up in double

 public:
  static size_t scratch_bytes(int vocab_size) {
    return (2 * round_up(vocab_size, kLanes) + divide_up(vocab_size, kStretch)) * sizeof(float);
  }

  Sampler(const SampleRequest& request, const float* logits, int vocab_size, const Scratch& scratch)
      : request_(request), size_(round_up(vocab_size, kLanes)), values_(scratch.as<float>()),
        counts_(scratch.as<int>() + size_), peaks_(values_ + 2 * size_) {
    std::fill(std::copy_n(logits, vocab_size, values_), values_ + size_, -kInfinity);
  }

  int choose() {
    if (request_.allowed) forbid();
    for (int i = 0; i < request_.bias_count; ++i) values_[request_.bias_tokens[i]] += request_.bias_values[i];
    if (request_.repetition_penalty != 1 || request_.presence_penalty != 0 || request_.frequency_penalty != 0)
      penalise();
    const float peak = find_peaks([](Floats logits) { return logits; });
    if (request_.allowed && peak == -kInfinity) return first_allowed();
    if (request_.temperature == 0 || !std::isfinite(peak)) return find(peak);

    float coldness = 1 / request_.temperature;
    find_peaks([&](Floats logits) { return exp((logits - peak) * coldness); });
    float floor = std::max(request_.min_p, std::numeric_limits<float>::min());
    if (request_.top_k > 0) floor = raise_floor(floor, request_.top_k, [](Floats) { return splat(1); });
    auto mass = [](Floats weights) { return weights; };
    if (request_.top_p < 1) floor = raise_floor(floor, request_.top_p * total(floor, mass), mass);
    return walk(floor, request_.uniform * total(floor, mass));
  }

 private:
  uint32_t allowed_from(int token) const {
    return token / 8 < request_.allowed_bytes ? uint8_t(request_.allowed[token / 8]) >> token % 8 : 0;
  }

  void forbid() {
    const Words bits = (Words{} + 1) << Words(lane_numbers());
    for (int i = 0; i < size_; i += kLanes) {
      uint32_t word = allowed_from(i) | allowed_from(i + 8) << 8;
      store(values_ + i, (bits & word) != 0 ? load(values_ + i) : splat(-kInfinity));
    }
  }

  int first_allowed() const {
    for (int token = 0; token < size_; ++token) {
      if (allowed_from(token) & 1) return token;
    }
    return 0;
  }

  void penalise() {
    const int32_t *tokens = request_.tokens, *end = tokens + request_.length;
    for (auto token = tokens; token < end; ++token) counts_[*token] = 0;
    for (auto token = tokens + request_.prompt_length; token < end; ++token) ++counts_[*token];
    for (auto token = tokens; token < end; ++token) {
      int count = std::exchange(counts_[*token], -1);
      if (count < 0) continue;
      float& logit = values_[*token];
      logit = logit > 0 ? logit / request_.repetition_penalty : logit * request_.repetition_penalty;
      if (count > 0) logit -= request_.frequency_penalty * float(count) + request_.presence_penalty;
    }
  }

  // Changes every value, notes each stretch's highest, and returns the highest of all.
  template <class Change>
  float find_peaks(Change change) const {
    float highest = -kInfinity;
    for (int first = 0; first < size_; first += kStretch) {
      Floats peaks = splat(-kInfinity);
      for (int i = first, end = std::min(first + kStretch, size_); i < end; i += kLanes) {
        Floats changed = change(load(values_ + i));
        store(values_ + i, changed);
        peaks = max(changed, peaks);
      }
      highest = std::max(highest, peaks_[first / kStretch] = max_of(peaks));
    }
    return highest;
  }

  int find(float peak) const {
    const int first = int(std::find(peaks_, peaks_ + divide_up(size_, kStretch) - 1, peak) - peaks_) * kStretch;
    const int token = int(std::find(values_ + first, values_ + size_, peak) - values_);
    return token < size_ ? token : 0;  // or else every logit is NaN
  }

  template <class Measure>
  float stretch_total(int first, float floor, Measure measure) const {
    if (peaks_[first / kStretch] < floor) return 0;
    Floats sum = {};
    for (int i = first; i < std::min(first + kStretch, size_); i += kLanes) {
      Floats weights = load(values_ + i);
      sum += weights >= floor ? measure(weights) : Floats{};
    }
    return sum_of(sum);
  }

  // The measure of all weights that reach `floor`.
  template <class Measure>
  double total(float floor, Measure measure) const {
    double sum = 0;
    for (int first = 0; first < size_; first += kStretch) sum += stretch_total(first, floor, measure);
    return sum;
  }

  // The highest floor that keeps `needed`. Positive floats order as their bits do, so bisection needs no sort.
  template <class Measure>
  float raise_floor(float floor, double needed, Measure measure) const {
    const float largest = 1;
    uint32_t keeps = load_as<uint32_t>(&floor), loses = load_as<uint32_t>(&largest) + 1;
    while (loses - keeps > 1) {
      uint32_t middle = keeps + (loses - keeps) / 2;
      (total(load_as<float>(&middle), measure) >= needed ? keeps : loses) = middle;
    }
    return load_as<float>(&keeps);
  }

  // The kept token at which the running total of weights passes `target`.
  int walk(float floor, double target) const {
    int token = 0;
    for (int first = 0; first < size_; first += kStretch) {
      float mass = stretch_total(first, floor, [](Floats weights) { return weights; });
      if (mass > 0) token = first;
      if (mass > target) break;
      target -= mass;
    }
    int chosen = 0;
    for (int end = std::min(token + kStretch, size_); token < end && target >= 0; ++token) {
      if (values_[token] >= floor) chosen = token, target -= values_[token];
    }
    return chosen;
  }

  const SampleRequest& request_;
  const int size_;
  float* const values_;  // logits, and then weights in (0, 1]
  int* const counts_;
  float* const peaks_;  // of each stretch: most hold no token that a floor keeps
};

}  // namespace

void run(Machine& machine, const Sample& op) {
  machine.reserve_scratch(Sampler::scratch_bytes(op.vocab_size));
  machine.threads.run(machine.step.sample_request_count, [&](int index, int thread) {
    SampleRequest& request = machine.step.sample_requests[index];
    const float* logits = op.logits + size_t(request.row) * op.vocab_size;
    int token = Sampler(request, logits, op.vocab_size, machine.scratch[thread]).choose();
    request.token = std::min(token, op.vocab_size - 1);
  });
}
