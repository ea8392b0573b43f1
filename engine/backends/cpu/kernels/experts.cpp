// Mixture of experts: top-k routing, and the experts' MLPs.
//
// Route writes a row [expert ids | weights] for each token, with `top_k` floats in each half. Experts then sorts the
// (token, expert) assignments by expert, so that each expert's rows are consecutive in `hidden` and `expert_outputs`:
//
//   grouped GEMM:    hidden = activation(up(norm(x))), reading the rows of x through the sorted token indices
//   grouped GEMM:    expert_outputs = down(hidden)
//   for each token:  out = residual + the weighted sum of its experts' outputs, in routing order
#include <numeric>

#include "context.h"

namespace {

// Returns the index of the first highest value, and sets that value to -infinity.
int pop_argmax(float* values, int count) {
  float* best = std::max_element(values, values + count);
  *best = -kInfinity;
  return int(best - values);
}

// Applies the sigmoid or the softmax to one token's router logits. `scores` is padded to whole vectors.
void compute_scores(const Route& op, const float* logits, float* scores) {
  const int padded_size = round_up(op.num_experts, kLanes);
  float* padding = std::copy_n(logits, op.num_experts, scores);
  std::fill(padding, scores + padded_size, -kInfinity);
  if (!op.softmax) {
    for (int i = 0; i < padded_size; i += kLanes) store(scores + i, sigmoid(load(scores + i)));
    return;
  }
  float max_logit = *std::max_element(logits, logits + op.num_experts);
  Floats sum = {};
  for (int i = 0; i < padded_size; i += kLanes) {
    store(scores + i, exp(load(scores + i) - max_logit));
    sum += load(scores + i);
  }
  for (int i = 0; i < padded_size; i += kLanes) store(scores + i, load(scores + i) / reduce_sum(sum));
}

// Grouped top-k: masks the experts outside the best groups. A group's score is the sum of its two highest scores.
void mask_unselected_groups(const Route& op, float* biased_scores, float* group_scores) {
  const int group_size = op.num_experts / op.num_groups;
  for (int group = 0; group < op.num_groups; ++group) {
    float top_two[2];
    std::partial_sort_copy(biased_scores + group * group_size, biased_scores + (group + 1) * group_size, top_two,
                           top_two + 2, std::greater<>());
    group_scores[group] = std::max(top_two[0] + top_two[1], std::numeric_limits<float>::lowest());
  }
  for (int i = 0; i < op.top_k_groups; ++i) pop_argmax(group_scores, op.num_groups);
  for (int group = 0; group < op.num_groups; ++group) {
    bool is_selected = group_scores[group] == -kInfinity;
    if (!is_selected) std::fill_n(biased_scores + group * group_size, group_size, -kInfinity);
  }
}

void route_token(const Route& op, int row, float* scratch) {
  float* scores = scratch;
  float* biased_scores = scores + round_up(op.num_experts, kLanes);
  compute_scores(op, op.x + size_t(row) * op.num_experts, scores);
  for (int expert = 0; expert < op.num_experts; ++expert) {
    // The max turns a NaN into a finite number, so that no expert is selected twice.
    float biased = scores[expert] + (op.bias ? op.bias[expert] : 0);
    biased_scores[expert] = std::max(std::numeric_limits<float>::lowest(), biased);
  }
  if (op.top_k_groups < op.num_groups) mask_unselected_groups(op, biased_scores, biased_scores + op.num_experts);

  float* expert_ids = op.out + size_t(row) * 2 * op.top_k;
  float* weights = expert_ids + op.top_k;
  float weight_sum = 0;
  for (int i = 0; i < op.top_k; ++i) {
    int expert = pop_argmax(biased_scores, op.num_experts);
    expert_ids[i] = float(expert);
    weights[i] = scores[expert];
    weight_sum += weights[i];
  }
  float factor = op.min_weight_sum > 0 ? op.scale / std::max(weight_sum, op.min_weight_sum) : op.scale;
  for (int i = 0; i < op.top_k; ++i) weights[i] *= factor;
}

// A counting sort, by expert, of the assignments to this rank's experts.
// Assignment `token * top_k + i` is that token's i-th expert, and its slot is its index in the sorted order.
struct SortedAssignments {
  SortedAssignments(const Experts& op, int num_tokens)
      : expert_starts(op.num_local_experts + 1), slot_of_assignment(size_t(num_tokens) * op.top_k, -1) {
    auto for_each_local_assignment = [&](const auto& visit) {
      for (size_t assignment = 0; assignment < slot_of_assignment.size(); ++assignment) {
        int token = int(assignment / op.top_k);
        int expert = int(op.routes[assignment + size_t(token) * op.top_k]) - op.first_expert;
        if (expert >= 0 && expert < op.num_local_experts) visit(assignment, token, expert);
      }
    };
    for_each_local_assignment([&](size_t, int, int expert) { ++expert_starts[expert + 1]; });
    std::partial_sum(expert_starts.begin(), expert_starts.end(), expert_starts.begin());
    token_of_slot.resize(expert_starts.back());
    std::vector<int> next_slot = expert_starts;
    for_each_local_assignment([&](size_t assignment, int token, int expert) {
      int slot = next_slot[expert]++;
      slot_of_assignment[assignment] = slot;
      token_of_slot[slot] = token;
    });
  }

  std::vector<int> expert_starts;       // local expert e has slots expert_starts[e] to expert_starts[e + 1]
  std::vector<int> slot_of_assignment;  // -1 if the expert is on another rank
  std::vector<int> token_of_slot;
};

}  // namespace

void run(Context& context, const Route& op) {
  context.reserve_thread_scratch(3 * round_up(op.num_experts, kLanes) * sizeof(float));
  context.threads.parallel_for(context.num_rows(op.on_logit_rows), [&](int row, int thread) {
    route_token(op, row, context.thread_scratch[thread].as<float>());
  });
}

void run(Context& context, const Experts& op) {
  const int num_tokens = context.num_rows(op.on_logit_rows);
  const SortedAssignments sorted(op, num_tokens);
  const size_t width = op.width;
  std::vector<Gemm> up_gemms, down_gemms;
  for (int expert = 0; expert < op.num_local_experts; ++expert) {
    const int first_slot = sorted.expert_starts[expert];
    const int num_slots = sorted.expert_starts[expert + 1] - first_slot;
    if (!num_slots) continue;
    const GroupMatrix &up = op.ups[expert], &down = op.downs[expert];
    const size_t hidden_width = up.matrix.rows;
    float* hidden = op.hidden + first_slot * hidden_width;
    float* outputs = op.expert_outputs + first_slot * width;
    const int* x_rows = &sorted.token_of_slot[first_slot];
    Linear up_op = plain_linear(hidden, op.x, up);
    up_op.norm_eps = op.norm_eps;
    up_op.activation = op.activation;
    up_gemms.push_back({up_op, num_slots, width, hidden_width, x_rows});
    down_gemms.push_back({plain_linear(outputs, hidden, down), num_slots, hidden_width, width});
  }
  grouped_gemm(context, up_gemms.data(), int(up_gemms.size()));
  grouped_gemm(context, down_gemms.data(), int(down_gemms.size()));

  // A token's experts are read side by side, because a core then has more reads from memory in flight.
  context.threads.parallel_for(num_tokens, [&](int row, int) {
    const int top_k = op.top_k;
    const int* slots = &sorted.slot_of_assignment[size_t(row) * top_k];
    const float* weights = op.routes + (size_t(row) * 2 + 1) * top_k;
    for (int d = 0, remaining = op.width; remaining > 0; d += kLanes, remaining -= kLanes) {
      Floats sum = op.residual ? load(op.residual + row * width + d, remaining) : Floats{};
      for (int i = 0; i < top_k; ++i) {
        if (slots[i] >= 0) sum += weights[i] * load(op.expert_outputs + slots[i] * width + d, remaining);
      }
      store(op.out + row * width + d, sum, remaining);
    }
  });
}

void run(Context& context, const SigmoidGate& op) {
  context.threads.parallel_for(context.num_rows(op.on_logit_rows), [&](int row, int) {
    const float factor = sigmoid(splat(op.gate[row]))[0];
    for (size_t i = size_t(row) * op.width, end = i + op.width; i < end; ++i) op.out[i] = op.x[i] * factor;
  });
}
