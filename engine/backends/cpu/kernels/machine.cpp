// A program is a list of ops, and a step runs them in order.
#include "machine.h"

namespace {

constexpr int kRunTokens = 12;

void describe_step(Machine& machine, const Chunk* chunks, int count) {
  machine.tokens.clear();
  machine.runs.clear();
  machine.logit_rows.clear();
  machine.longest = 0;
  for (const Chunk* chunk = chunks; chunk < chunks + count; ++chunk) {
    machine.longest = std::max(machine.longest, chunk->stop);
    for (int position = chunk->start; position < chunk->stop; ++position) {
      int row = int(machine.tokens.size()), left = chunk->stop - position;
      if ((position - chunk->start) % kRunTokens == 0) machine.runs.push_back({row, std::min(left, kRunTokens)});
      if (left <= chunk->logit_rows) machine.logit_rows.push_back(row);
      machine.tokens.push_back({chunk, position});
    }
  }
}

template <class Op>
void add(Machine* machine, const Op* op) {
  machine->program.push_back([machine, copy = *op] { run(*machine, copy); });
}

}  // namespace

void run(Machine& machine, const SelectLogitRows& op) {
  float* out = op.out;
  for (int row : machine.logit_rows) out = std::copy_n(op.x + size_t(row) * op.width, op.width, out);
}

void run(Machine& machine, const LoadHiddenStates& op) {
  for (size_t row = 0, width = op.width; row < machine.tokens.size(); ++row) {
    std::copy_n(op.x + machine.step.recalled[row] * width, width, op.out + row * width);
  }
}

void run(Machine& machine, const RMSNorm& op) {
  machine.threads.run(machine.rows(op.on_logit_rows), [&](int row, int) {
    size_t at = size_t(row) * op.width;
    float factor = inverse_rms(op.x + at, op.width, op.norm_eps);
    for (int i = 0; i < op.width; ++i, ++at) {
      op.out[at] = op.x[at] * factor * op.gain[i] + (op.residual ? op.residual[at] : 0);
    }
  });
}

const char* engine_instruction_set() { return runs_here() ? kName : nullptr; }

Machine* engine_open(int32_t threads) try {
  return new Machine(threads);
} catch (const std::exception&) {
  return nullptr;
}

void engine_close(Machine* machine) { delete machine; }

void engine_add_embed(Machine* machine, const Embed* op) { add(machine, op); }
void engine_add_ropetable(Machine* machine, const RopeTable* op) { add(machine, op); }
void engine_add_linear(Machine* machine, const Linear* op) { add(machine, op); }
void engine_add_attention(Machine* machine, const Attention* op) { add(machine, op); }
void engine_add_headlinear(Machine* machine, const HeadLinear* op) { add(machine, op); }
void engine_add_rmsnorm(Machine* machine, const RMSNorm* op) { add(machine, op); }
void engine_add_mlaattention(Machine* machine, const MLAAttention* op) { add(machine, op); }
void engine_add_route(Machine* machine, const Route* op) { add(machine, op); }
void engine_add_experts(Machine* machine, const Experts* op) { add(machine, op); }
void engine_add_allreduce(Machine* machine, const AllReduce* op) { add(machine, op); }
void engine_add_gatherlogits(Machine* machine, const GatherLogits* op) { add(machine, op); }
void engine_add_selectlogitrows(Machine* machine, const SelectLogitRows* op) { add(machine, op); }
void engine_add_loadhiddenstates(Machine* machine, const LoadHiddenStates* op) { add(machine, op); }
void engine_add_sample(Machine* machine, const Sample* op) { add(machine, op); }

// Returns an Outcome.
int32_t engine_step(Machine* machine, const Step* step) try {
  machine->step = *step;
  describe_step(*machine, step->chunks, step->chunk_count);
  for (int op = step->first_op; op < step->end_op; ++op) machine->program[op]();
  return DONE;
} catch (const std::bad_alloc&) {
  return NO_MEMORY;
} catch (const PeerLost&) {
  return PEER_LOST;
}
