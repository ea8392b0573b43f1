// The entry points that build a program and run a step, and the ops that only copy or normalise rows.
//
// Python adds each op once, at load. engine_step then maps the step's rows to sequences and positions, and runs a range
// of the ops in order on the calling thread. Each op starts its own parallel loops.
#include "context.h"

namespace {

// The most tokens in a QueryBlock. It is an estimate: larger blocks reuse a KV split more, but make fewer tasks.
constexpr int kQueryBlockTokens = 24;

// Fills in the context's description of each row of the step.
void index_rows(Context& context, const Chunk* chunks, int num_chunks) {
  context.rows.clear();
  context.chunk_first_rows.clear();
  context.query_blocks.clear();
  context.logit_rows.clear();
  for (const Chunk* chunk = chunks; chunk < chunks + num_chunks; ++chunk) {
    context.chunk_first_rows.push_back(int(context.rows.size()));
    for (int position = chunk->start; position < chunk->stop; ++position) {
      int row = int(context.rows.size());
      int remaining = chunk->stop - position;
      if ((position - chunk->start) % kQueryBlockTokens == 0) {
        context.query_blocks.push_back({row, std::min(remaining, kQueryBlockTokens)});
      }
      if (remaining <= chunk->logit_rows) context.logit_rows.push_back(row);
      context.rows.push_back({chunk, position});
    }
  }
}

template <class Op>
void add_op(Context* context, const Op* op) {
  context->program.push_back([context, copy = *op] { run(*context, copy); });
}

}  // namespace

void run(Context& context, const SelectLogitRows& op) {
  float* out = op.out;
  for (int row : context.logit_rows) out = std::copy_n(op.x + size_t(row) * op.width, op.width, out);
}

void run(Context& context, const InputEmbeddings& op) {
  const size_t width = op.width;
  if (op.x) std::copy_n(op.x, context.rows.size() * width, op.out);
  for (int64_t i = 0; i < context.step.input_row_count; ++i) {
    std::copy_n(context.step.input_values + i * width, width, op.out + context.step.input_rows[i] * width);
  }
}

void run(Context& context, const Pool& op) {
  const size_t width = op.width;
  if (op.mode == CONCATENATE) {  // the rows of a run are neighbours in memory already
    std::copy_n(op.x, context.rows.size() * width, op.out);
    return;
  }
  const float* x = op.x;
  float* out = op.out;
  for (const Chunk* chunk = context.step.chunks; chunk < context.step.chunks + context.step.chunk_count; ++chunk) {
    const int run_length = (chunk->stop - chunk->start) / chunk->logit_rows;
    for (int i = 0; i < chunk->logit_rows; ++i, x += run_length * width, out += width) {
      std::copy_n(x, width, out);
      for (const float* row = x + width; op.mode != FIRST && row < x + run_length * width; row += width) {
        for (size_t d = 0; d < width; ++d) out[d] = op.mode == MAX ? std::max(out[d], row[d]) : out[d] + row[d];
      }
      for (size_t d = 0; op.mode == MEAN && d < width; ++d) out[d] /= float(run_length);
    }
  }
}

void run(Context& context, const LoadHiddenStates& op) {
  for (size_t row = 0, width = op.width; row < context.rows.size(); ++row) {
    std::copy_n(op.x + context.step.hidden_state_rows[row] * width, width, op.out + row * width);
  }
}

void run(Context& context, const RMSNorm& op) {
  context.threads.parallel_for(context.num_rows(op.on_logit_rows), [&](int row, int) {
    const size_t start = size_t(row) * op.width;
    const float norm_factor = inverse_rms(op.x + start, op.width, op.norm_eps);
    for (int i = 0, remaining = op.width; remaining > 0; i += kLanes, remaining -= kLanes) {
      const Floats residual = op.residual ? load(op.residual + start + i, remaining) : Floats{};
      const Floats normalized = load(op.x + start + i, remaining) * norm_factor;
      store(op.out + start + i, normalized * load(op.gain + i, remaining) + residual, remaining);
    }
  });
}

void run(Context& context, const LayerNorm& op) {
  context.threads.parallel_for(context.num_rows(op.on_logit_rows), [&](int row, int) {
    const int width = op.width;
    const float *x = op.x + size_t(row) * width, *gain = op.gain, *bias = op.bias;
    float* out = op.out + size_t(row) * width;
    Floats sums = {};
    for (int i = 0; i < width; i += kLanes) sums += load(x + i, width - i);
    const float mean = reduce_sum(sums) / float(width);
    for (int i = 0; i < width; i += kLanes) store(out + i, load(x + i, width - i) - mean, width - i);
    const float norm_factor = inverse_rms(out, width, op.norm_eps);
    for (int i = 0, remaining = width; remaining > 0; i += kLanes, remaining -= kLanes) {
      const Floats normalized = load(out + i, remaining) * norm_factor;
      store(out + i, normalized * load(gain + i, remaining) + load(bias + i, remaining), remaining);
    }
  });
}

const char* engine_instruction_set() { return cpu_is_supported() ? kInstructionSet : nullptr; }

int32_t engine_built_for_amx() {
#if defined(SIMD_AMX)
  return true;
#else
  return false;
#endif
}

Context* engine_open(const NodeThreads* nodes, int32_t node_count) try {
  std::vector<ThreadPool::Node> pool_nodes;
  for (const NodeThreads* node = nodes; node < nodes + node_count; ++node) {
    pool_nodes.push_back({node->thread_count, std::vector<int>(node->cpus, node->cpus + node->cpu_count), node->node});
  }
  return new Context(std::move(pool_nodes));
} catch (const std::exception&) {
  return nullptr;
}

void engine_close(Context* context) { delete context; }

// A matrix's strips lie in memory in the order of its tasks, so a node's share of the bytes is what its threads read.
void engine_place_matrix(Context* context, const PackedMatrix* matrix) {
  ThreadPool& threads = context->threads;
  if (threads.nodes()[0].id < 0 || !numa::may_move_memory()) return;
  const char* data = static_cast<const char*>(matrix->data);
  const int64_t num_bytes = engine_packed_bytes(matrix);
  threads.parallel_for(int(threads.nodes().size()), [&](int node, int) {
    const char* begin = data + threads.node_share_start(node, num_bytes);
    const char* end = data + threads.node_share_start(node + 1, num_bytes);
    numa::move_to_node(begin, end, threads.nodes()[node].id);
  });
}

void engine_add_embed(Context* context, const Embed* op) { add_op(context, op); }
void engine_add_inputembeddings(Context* context, const InputEmbeddings* op) { add_op(context, op); }
void engine_add_lora(Context* context, const Lora* op) { add_op(context, op); }
void engine_add_pool(Context* context, const Pool* op) { add_op(context, op); }
void engine_add_ropetable(Context* context, const RopeTable* op) { add_op(context, op); }
void engine_add_linear(Context* context, const Linear* op) { add_op(context, op); }
void engine_add_attention(Context* context, const Attention* op) { add_op(context, op); }
void engine_add_headlinear(Context* context, const HeadLinear* op) { add_op(context, op); }
void engine_add_rmsnorm(Context* context, const RMSNorm* op) { add_op(context, op); }
void engine_add_layernorm(Context* context, const LayerNorm* op) { add_op(context, op); }
void engine_add_mlaattention(Context* context, const MLAAttention* op) { add_op(context, op); }
void engine_add_gateddeltanet(Context* context, const GatedDeltaNet* op) { add_op(context, op); }
void engine_add_sigmoidgate(Context* context, const SigmoidGate* op) { add_op(context, op); }
void engine_add_route(Context* context, const Route* op) { add_op(context, op); }
void engine_add_experts(Context* context, const Experts* op) { add_op(context, op); }
void engine_add_allreduce(Context* context, const AllReduce* op) { add_op(context, op); }
void engine_add_gatherlogits(Context* context, const GatherLogits* op) { add_op(context, op); }
void engine_add_selectlogitrows(Context* context, const SelectLogitRows* op) { add_op(context, op); }
void engine_add_loadhiddenstates(Context* context, const LoadHiddenStates* op) { add_op(context, op); }
void engine_add_sample(Context* context, const Sample* op) { add_op(context, op); }

int32_t engine_step(Context* context, const Step* step) try {
  [[maybe_unused]] const numa::ScopedAffinity affinity = context->threads.bind_caller();
  context->step = *step;
  index_rows(*context, step->chunks, step->chunk_count);
  for (int op = step->first_op; op < step->end_op; ++op) context->program[op]();
  return DONE;
} catch (const std::bad_alloc&) {
  return NO_MEMORY;
} catch (const ConnectionLost&) {
  return CONNECTION_LOST;
}
