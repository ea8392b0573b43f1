// LoRA: computes up(down(norm(x))) for each token that has an adapter, and zeros for the others.
//
// The tokens of one adapter form two ordinary GEMMs, so a token's update does not depend on the rest of the batch.
#include "context.h"

namespace {

// Writes the update of these rows, which all have the same adapter.
void apply_adapter(Context& context, const Lora& op, const LoraMatrices& matrices, const std::vector<int>& rows) {
  const size_t rank = matrices.down.rows, out_width = op.out_width;
  const int num_rows = int(rows.size());
  context.lora_scratch.reserve(num_rows * (rank + out_width) * sizeof(float));
  float* reduced = context.lora_scratch.as<float>();
  float* updates = reduced + num_rows * rank;

  Gemm down{plain_linear(reduced, op.x, {op.gain, matrices.down, nullptr}), num_rows, size_t(op.x_width), rank};
  down.op.norm_eps = op.norm_eps;
  down.x_rows = rows.data();
  grouped_gemm(context, &down, 1);
  const Gemm up{plain_linear(updates, reduced, {nullptr, matrices.up, nullptr}), num_rows, rank, out_width};
  grouped_gemm(context, &up, 1);
  context.threads.parallel_for(num_rows, [&](int i, int) {
    std::copy_n(updates + i * out_width, out_width, op.out + rows[i] * out_width);
  });
}

}  // namespace

void run(Context& context, const Lora& op) {
  std::vector<const LoraMatrices*> adapter_of_row(context.num_rows(op.on_logit_rows));
  context.has_lora_update = false;
  for (size_t row = 0; row < adapter_of_row.size(); ++row) {
    const LoraMatrices* adapter = context.rows[op.on_logit_rows ? context.logit_rows[row] : row].chunk->adapter;
    if (!adapter || !adapter[op.index].down.data) continue;
    adapter_of_row[row] = adapter + op.index;
    context.has_lora_update = true;
  }
  if (!context.has_lora_update) return;

  std::vector<const LoraMatrices*> finished;
  std::vector<int> rows;
  for (size_t first = 0; first < adapter_of_row.size(); ++first) {
    const LoraMatrices* adapter = adapter_of_row[first];
    if (!adapter) {
      std::fill_n(op.out + first * op.out_width, op.out_width, 0.f);
    } else if (std::find(finished.begin(), finished.end(), adapter) == finished.end()) {
      finished.push_back(adapter);
      rows.clear();
      for (size_t row = first; row < adapter_of_row.size(); ++row) {
        if (adapter_of_row[row] == adapter) rows.push_back(int(row));
      }
      apply_adapter(context, op, *adapter, rows);
    }
  }
}
