// A mixture of experts: each token's choice, and the experts' products with the tokens that chose them.
#include <numeric>

#include "machine.h"

namespace {

// The index of the highest value, the first of equals, which then no longer counts.
int take_best(float* values, int count) {
  float* best = std::max_element(values, values + count);
  *best = -kInfinity;
  return int(best - values);
}

// `scores` is padded to whole vectors.
void score(const Route& op, const float* logits, float* scores) {
  const int size = round_up(op.experts, kLanes);
  std::fill(std::copy_n(logits, op.experts, scores), scores + size, -kInfinity);
  if (!op.softmax) {
    for (int i = 0; i < size; i += kLanes) store(scores + i, sigmoid(load(scores + i)));
    return;
  }
  float peak = *std::max_element(logits, logits + op.experts);
  Floats total = {};
  for (int i = 0; i < size; i += kLanes) {
    store(scores + i, exp(load(scores + i) - peak));
    total += load(scores + i);
  }
  for (int i = 0; i < size; i += kLanes) store(scores + i, load(scores + i) / sum_of(total));
}

// Takes the experts of all but the best groups out of the running.
void limit_to_groups(const Route& op, float* merits, float* group_merits) {
  const int size = op.experts / op.groups;
  for (int group = 0; group < op.groups; ++group) {
    float best[2];
    std::partial_sort_copy(merits + group * size, merits + (group + 1) * size, best, best + 2, std::greater<>());
    group_merits[group] = std::max(best[0] + best[1], std::numeric_limits<float>::lowest());
  }
  for (int i = 0; i < op.active_groups; ++i) take_best(group_merits, op.groups);
  for (int group = 0; group < op.groups; ++group) {
    if (group_merits[group] != -kInfinity) std::fill_n(merits + group * size, size, -kInfinity);
  }
}

void route(const Route& op, int row, float* scratch) {
  float *scores = scratch, *merits = scores + round_up(op.experts, kLanes);
  score(op, op.x + size_t(row) * op.experts, scores);
  for (int expert = 0; expert < op.experts; ++expert) {  // a NaN becomes a number, so that no expert is taken twice
    merits[expert] = std::max(std::numeric_limits<float>::lowest(), scores[expert] + (op.bias ? op.bias[expert] : 0));
  }
  if (op.active_groups < op.groups) limit_to_groups(op, merits, merits + op.experts);
  float *chosen = op.out + size_t(row) * 2 * op.active, *weights = chosen + op.active, total = 0;
  for (int i = 0; i < op.active; ++i) {
    int expert = take_best(merits, op.experts);
    chosen[i] = float(expert);
    total += weights[i] = scores[expert];
  }
  float factor = op.norm_floor > 0 ? op.scale / std::max(total, op.norm_floor) : op.scale;
  for (int i = 0; i < op.active; ++i) weights[i] *= factor;
}

// A choice is one token's taking of one expert. Each that falls to this rank gets a slot, in the order of experts.
struct Slots {
  Slots(const Experts& op, int tokens) : starts(op.count + 1), of_choice(size_t(tokens) * op.active, -1) {
    auto each_held = [&](const auto& visit) {
      for (size_t choice = 0; choice < of_choice.size(); ++choice) {
        int token = int(choice / op.active), expert = int(op.routes[choice + size_t(token) * op.active]) - op.first;
        if (expert >= 0 && expert < op.count) visit(choice, token, expert);
      }
    };
    each_held([&](size_t, int, int expert) { ++starts[expert + 1]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    token.resize(starts.back());
    std::vector<int> next = starts;
    each_held([&](size_t choice, int row, int expert) { token[of_choice[choice] = next[expert]++] = row; });
  }

  std::vector<int> starts;     // expert e has slots starts[e] to starts[e + 1]
  std::vector<int> of_choice;  // or -1
  std::vector<int> token;      // of each slot
};

}  // namespace

void run(Machine& machine, const Route& op) {
  machine.reserve_scratch(3 * round_up(op.experts, kLanes) * sizeof(float));
  machine.threads.run(machine.rows(op.on_logit_rows), [&](int row, int thread) {
    route(op, row, machine.scratch[thread].as<float>());
  });
}

void run(Machine& machine, const Experts& op) {
  const int tokens = machine.rows(op.on_logit_rows);
  const Slots slots(op, tokens);
  const size_t width = op.width;
  std::vector<Job> ups, downs;
  for (int expert = 0; expert < op.count; ++expert) {
    const int first = slots.starts[expert], count = slots.starts[expert + 1] - first;
    if (!count) continue;
    const Member &up = op.ups[expert], &down = op.downs[expert];
    const size_t size = up.matrix.rows;
    float *hidden = op.hidden + first * size, *parts = op.parts + first * width;
    const int* rows = &slots.token[first];
    ups.push_back({{hidden, op.x, up.gain, nullptr, nullptr, up.matrix, op.norm_eps, 0}, count, width, size, rows});
    downs.push_back({{parts, hidden, down.gain, nullptr, nullptr, down.matrix, 0, 0}, count, size, width});
  }
  multiply(machine, ups.data(), int(ups.size()));
  multiply(machine, downs.data(), int(downs.size()));

  machine.threads.run(tokens, [&](int row, int) {
    float* out = op.out + row * width;
    op.residual ? std::copy_n(op.residual + row * width, width, out) : std::fill_n(out, width, 0.f);
    for (int i = 0; i < op.active; ++i) {
      int slot = slots.of_choice[size_t(row) * op.active + i];
      if (slot < 0) continue;
      const float weight = op.routes[(size_t(row) * 2 + 1) * op.active + i], *part = op.parts + slot * width;
      for (size_t d = 0; d < width; ++d) out[d] += weight * part[d];
    }
  });
}
