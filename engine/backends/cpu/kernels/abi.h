// The interface between Python and the kernels. abi.py parses this file, so keep each field and function on one line.
//
// Each op's struct mirrors the class of the same name in program/ops.py, which says what the op computes. Activations
// are dense row-major floats. An op with `on_logit_rows` runs only on the rows that SelectLogitRows kept.
// Python owns every buffer and checks every size.
#pragma once

#include <cstdint>

enum Storage : int32_t { FLOAT32, FLOAT16, BFLOAT16, WINT8, WINT6, WINT4, FP8, UINT8, INTEGER, INT16 };

// See IntegerFormat in program/weights.py.
struct IntegerFormat {
  const int32_t* column_order;  // or null
  const uint8_t* levels;        // sixteen bytes, or null
  int32_t max_level;            // the largest of those, or 0
  int32_t bits;
  int32_t group_size;
  int32_t scale_storage;
  int32_t zero_point;  // -1 if each group has its own
  int32_t has_minimums;
  int32_t sub_group_size;
};

// A matrix in the layout of formats.h. A gated one is a gate and an up projection, of `rows` rows each.
struct PackedMatrix {
  void* data;
  int32_t storage;
  int32_t rows;
  int32_t columns;
  int32_t gated;
  const float* mean;  // a float row that is subtracted from every row before packing, or null
  IntegerFormat integers;  // only for the storage INTEGER, whose layout is in integer_matrix.h
};

// Consecutive rows of a checkpoint's matrix, as the input of engine_pack.
struct SourceRows {
  const void* data;
  const float* gain;  // multiplies each column, or null
  int32_t storage;
  int32_t first_row;  // a multiple of 64
  int32_t num_rows;
  int32_t is_up;  // in a gated matrix, whether these rows belong to the up projection
  const float* scales;  // if the storage is FP8, a scale for each engine_fp8_group_size() columns of each row
};

// Consecutive rows of a quantised checkpoint's matrix. See IntegerRows in program/weights.py.
struct IntegerRows {
  const uint8_t* codes;
  const float* scales;
  const uint8_t* zero_points;
  const float* minimums;
  const int8_t* sub_scales;
  const int8_t* sub_minimums;
  int32_t first_row;  // a multiple of 64
  int32_t num_rows;
  int32_t is_up;
};

enum ActivationKind : int32_t { IDENTITY, SILU, GELU, GELU_TANH, TANH, CLAMPED_SWIGLU };

// See config/activation.py.
struct Activation {
  int32_t kind;
  float alpha;
  float limit;
};

enum EmbedIndex : int32_t { TOKEN, POSITION, SEGMENT };

struct Embed {
  float* out;
  PackedMatrix table;
  int32_t first_token;  // the token of the table's first row
  float scale;
  const float* gain;  // multiplies each column, or null
  const float* residual;  // or null
  int32_t index;  // an EmbedIndex
};

struct InputEmbeddings {
  float* out;
  const float* x;  // or null
  int32_t width;
};

struct RopeTable {
  float* out;  // a token's cosines, then its sines
  const double* frequencies;
  int32_t rope_pairs;
  float magnitude;
};

struct Linear {
  float* out;
  const float* x;
  // This multiplies each column of x: the norm's weight times a quantised matrix's column scales. It is null only if
  // there is neither.
  const float* gain;
  const float* bias;      // or null
  const float* residual;  // or null
  PackedMatrix matrix;
  float norm_eps;  // 0 leaves x unnormalised
  int32_t on_logit_rows;
  Activation activation;
  int32_t out_width;  // the width of `out` and `residual`, if the matrix fills only a part of each row; otherwise 0
  // What the Lora op before this one has computed, or null. A row is as wide as one of `out`, or twice that if gated.
  const float* lora_update;
};

// One adapter's float32 factors for one Lora op. Their `data` is null if the adapter leaves that projection alone.
struct LoraMatrices {
  PackedMatrix down;
  PackedMatrix up;
};

// Computes what each token's adapter adds to the product of the next Linear. It has no class in program/ops.py.
struct Lora {
  float* out;
  const float* x;
  const float* gain;  // the norm's weight, or null
  int32_t index;      // into each adapter's LoraMatrices
  int32_t x_width;
  int32_t out_width;
  float norm_eps;
  int32_t on_logit_rows;
};

// One matrix of a grouped GEMM. All matrices of a group have the same shape and storage.
struct GroupMatrix {
  const float* gain;  // multiplies each column of its input, or null
  PackedMatrix matrix;
  const float* bias;  // or null
};

struct HeadLinear {
  float* out;
  const float* x;
  const GroupMatrix* heads;
  int32_t num_heads;
  int32_t x_width;  // the width of one head's slice of x
};

struct RMSNorm {
  float* out;
  const float* x;
  const float* gain;
  const float* residual;  // or null
  int32_t width;
  float norm_eps;
  int32_t on_logit_rows;
};

struct LayerNorm {
  float* out;
  const float* x;
  const float* gain;
  const float* bias;
  int32_t width;
  float norm_eps;
  int32_t on_logit_rows;
};

struct Attention {
  float* out;
  const float* qkv;
  const float* rope_table;
  const float* q_gain;  // the weight of each query head's RMSNorm, or null
  const float* k_gain;
  const int32_t* group_starts;  // KV head k serves query heads group_starts[k] to group_starts[k + 1]
  void* cache;
  int32_t storage;  // INT16 means a float16 cache in the layout of int16_cache.h
  int32_t block_size;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t rope_pairs;  // the pairs of dimensions that RoPE rotates
  int32_t interleaved;
  int32_t window;  // INT32_MAX for full attention
  float norm_eps;
  int32_t gated;  // whether the input ends with a gate, whose sigmoid multiplies the output
  float scale;  // multiplies the scores
  int32_t cache_group;
  const float* sinks;  // one for each query head, or null
  int32_t bidirectional;  // whether a token also attends to the later tokens of its chunk
  int32_t allows_int8;  // whether an INT16 cache's distant positions may be multiplied as bytes; see int8_attention.h
};

struct MLAAttention {
  float* out;
  const float* absorbed;
  const float* queries;
  const float* compressed_kv;
  const float* rope_table;
  const float* gain;  // the weight of the latent's RMSNorm
  void* cache;
  int32_t storage;  // UINT8 means the packed rows of a sliding-window layer
  int32_t block_size;
  int32_t heads;
  int32_t latent_dim;
  int32_t query_dim;
  int32_t rope_pairs;
  int32_t interleaved;
  int32_t window;
  int32_t scale_group_size;  // in a packed row, the number of latent values that share a scale
  float min_absmax;  // in a packed row, a lower bound on the magnitude from which a scale is computed
  float norm_eps;
  float scale;
  int32_t cache_group;
};

struct GatedDeltaNet {
  float* out;
  const float* qkvz;
  const float* gates;
  const float* conv_weights;  // [conv_kernel][the channels of Q, K and V]
  const float* decay_rates;   // exp(log_decay_rate)
  const float* decay_biases;
  const float* gain;
  float* states;
  int64_t page_floats;
  int32_t block_size;
  int32_t heads;
  int32_t values_per_key;
  int32_t key_dim;
  int32_t value_dim;
  int32_t conv_kernel;
  float norm_eps;
  int32_t cache_group;
};

struct SigmoidGate {
  float* out;
  const float* x;
  const float* gate;
  int32_t width;
  int32_t on_logit_rows;
};

struct Route {
  float* out;
  const float* x;
  const float* bias;  // or null
  int32_t num_experts;
  int32_t top_k;
  int32_t num_groups;
  int32_t top_k_groups;
  int32_t softmax;  // whether scores are a softmax of the logits, rather than their sigmoids
  float min_weight_sum;  // weights are divided by max(their sum, this); 0 leaves them unnormalised
  float scale;
  int32_t on_logit_rows;
};

struct Experts {
  float* out;
  const float* x;
  const float* routes;
  const float* residual;  // or null
  float* hidden;
  float* expert_outputs;
  const GroupMatrix* ups;
  const GroupMatrix* downs;
  int32_t first_expert;  // the id of this rank's first expert
  int32_t num_local_experts;
  int32_t top_k;
  int32_t width;
  float norm_eps;
  int32_t on_logit_rows;
  Activation activation;
};

struct AllReduce {
  float* out;
  const float* x;
  int32_t width;
  int32_t on_logit_rows;
};

struct GatherLogits {
  float* out;
  const float* x;
  const int32_t* shard_starts;  // rank r has columns shard_starts[r] to shard_starts[r + 1]
};

// See NodeThreads in program/backend.py.
struct NodeThreads {
  const int32_t* cpus;
  int32_t cpu_count;  // 0 leaves the threads unbound
  int32_t thread_count;
  int32_t node;  // or -1
};

// How the collectives reach the other ranks.
struct Communicator {
  void* shared_memory;  // zeroed memory that all ranks map, or null to use the sockets
  const int32_t* sockets;  // indexed by rank: rank 0 is connected to all others, and they only to rank 0
  int32_t rank;
  int32_t world_size;
};

struct SelectLogitRows {
  float* out;
  const float* x;
  int32_t width;
};

enum PoolMode : int32_t { FIRST, MEAN, MAX, CONCATENATE };

struct Pool {
  float* out;
  const float* x;
  int32_t width;  // of x
  int32_t mode;
};

struct LoadHiddenStates {
  float* out;
  const float* x;
  int32_t width;
};

struct Sample {
  const float* logits;
  int32_t vocab_size;
};

// Positions start to stop of one sequence. The last `logit_rows` of them need logits.
struct Chunk {
  const int32_t* tokens;
  const int32_t* pages;  // the page table in one cache group; entries before a sliding window may be invalid
  int32_t start;
  int32_t stop;
  int32_t logit_rows;
  int32_t second_segment;
  const LoraMatrices* adapter;  // one for each Lora op, or null
};

// See SampleRequest in program/step.py.
struct SampleRequest {
  const int32_t* tokens;
  const int32_t* bias_tokens;
  const float* bias_values;
  const char* allowed;  // a bit for each token, or null
  double uniform;
  int32_t row;
  int32_t prompt_length;
  int32_t length;
  int32_t bias_count;
  int32_t allowed_bytes;
  int32_t top_k;
  float temperature;
  float top_p;
  float min_p;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty;
  int32_t token;  // the result
};

struct Step {
  const Chunk* chunks;  // [cache group][chunk_count]: the groups' copies differ only in `pages`
  SampleRequest* sample_requests;
  const int32_t* hidden_state_rows;  // one for each token, if the ops include LoadHiddenStates
  const int32_t* input_rows;  // the rows that InputEmbeddings replaces
  const float* input_values;
  int64_t input_row_count;
  int32_t chunk_count;
  int32_t sample_request_count;
  int32_t first_op;
  int32_t end_op;
};

enum StepStatus : int32_t { NO_MEMORY, DONE, CONNECTION_LOST };

struct Context;

#pragma GCC visibility push(default)
extern "C" {
const char* engine_instruction_set();  // null if this CPU cannot run this build
int32_t engine_built_for_amx();
int32_t engine_fp8_group_size();  // the columns that share a scale in a packed FP8 matrix
Context* engine_open(const NodeThreads* nodes, int32_t node_count);  // null if the threads cannot start
void engine_close(Context* context);
void engine_place_matrix(Context* context, const PackedMatrix* matrix);  // moves it to the nodes that will read it
int64_t engine_packed_bytes(const PackedMatrix* matrix);
void engine_pack(Context* context, const PackedMatrix* matrix, const SourceRows* rows);
void engine_pack_integers(Context* context, const PackedMatrix* matrix, const IntegerRows* rows);
void engine_unpack(const PackedMatrix* matrix, float* out);  // the matrix must not be gated
int64_t engine_shared_memory_bytes(int32_t world_size);
void engine_set_communicator(Context* context, const Communicator* communicator);
int32_t engine_mla_row_width(const MLAAttention* op);  // the number of elements in a cache row
int64_t engine_int16_cache_bytes(const Attention* op, int64_t num_pages);  // 0 if the op cannot use that layout
int32_t engine_attends_in_int8(const Attention* op);  // whether `allows_int8` has an effect on this op
void engine_read_int16_cache(const Attention* op, const int32_t* pages, int32_t num_tokens, void* rows);
void engine_write_int16_cache(const Attention* op, const int32_t* pages, int32_t num_tokens, const void* rows);
void engine_add_embed(Context* context, const Embed* op);
void engine_add_inputembeddings(Context* context, const InputEmbeddings* op);
void engine_add_lora(Context* context, const Lora* op);
void engine_add_pool(Context* context, const Pool* op);
void engine_add_ropetable(Context* context, const RopeTable* op);
void engine_add_linear(Context* context, const Linear* op);
void engine_add_attention(Context* context, const Attention* op);
void engine_add_headlinear(Context* context, const HeadLinear* op);
void engine_add_rmsnorm(Context* context, const RMSNorm* op);
void engine_add_layernorm(Context* context, const LayerNorm* op);
void engine_add_mlaattention(Context* context, const MLAAttention* op);
void engine_add_gateddeltanet(Context* context, const GatedDeltaNet* op);
void engine_add_sigmoidgate(Context* context, const SigmoidGate* op);
void engine_add_route(Context* context, const Route* op);
void engine_add_experts(Context* context, const Experts* op);
void engine_add_allreduce(Context* context, const AllReduce* op);
void engine_add_gatherlogits(Context* context, const GatherLogits* op);
void engine_add_selectlogitrows(Context* context, const SelectLogitRows* op);
void engine_add_loadhiddenstates(Context* context, const LoadHiddenStates* op);
void engine_add_sample(Context* context, const Sample* op);
int32_t engine_step(Context* context, const Step* step);  // returns a StepStatus
}
#pragma GCC visibility pop
