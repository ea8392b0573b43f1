// What Python and the kernels exchange. abi.py reads this file: keep to one field or function a line.
// Python owns every buffer and checks every size. Matrices of values are dense float rows.
#pragma once

#include <cstdint>

enum Storage : int32_t { FLOAT32, FLOAT16, BFLOAT16, WINT8, WINT6, WINT4, FP8, UINT8 };

// A matrix in the layout of formats.h. A gated one is a gate and an up projection of `rows` rows each.
struct Packed {
  void* data;
  int32_t storage;
  int32_t rows;
  int32_t columns;
  int32_t gated;
  const float* mean;  // a row that packing takes out of every row, and that stays in float; or null
};

// Rows of a checkpoint's matrix on their way into a Packed.
struct Rows {
  const void* data;
  const float* gain;  // multiplies each column, or null
  int32_t storage;
  int32_t first;  // a multiple of 64
  int32_t count;
  int32_t is_up;  // of a gated matrix: the up projection, not the gate
};

struct Embed {
  float* out;
  Packed table;
  int32_t first;  // the token of the table's first row
  float scale;
  const float* gain;  // multiplies each column, or null
};

struct RopeTable {
  float* out;  // a token's cosines, then its sines
  const double* frequencies;
  int32_t pairs;
  float magnitude;
};

struct Linear {
  float* out;
  const float* x;
  const float* gain;      // multiplies each column of x, or null
  const float* bias;      // or null
  const float* residual;  // or null
  Packed matrix;
  float norm_eps;  // 0 leaves x unnormalised
  int32_t on_logit_rows;
};

// One matrix of a bank. They all have one shape and one storage.
struct Member {
  const float* gain;  // multiplies each column of its input, or null
  Packed matrix;
};

struct HeadLinear {
  float* out;
  const float* x;
  const Member* heads;
  int32_t count;
  int32_t x_width;  // of one head's share of x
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

struct Attention {
  float* out;
  const float* qkv;
  const float* rope_table;
  const float* q_gain;  // RMSNorm of each head, or null
  const float* k_gain;
  const int32_t* group_starts;  // KV head k serves query heads group_starts[k] to group_starts[k + 1]
  void* cache;
  int32_t storage;
  int32_t block_size;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t pairs;
  int32_t interleaved;
  int32_t window;
  float norm_eps;
  int32_t gated;
  int32_t may_round;  // values to bfloat16, where the CPU then multiplies twice as fast
  float scale;  // multiplies the scores
  int32_t cache_group;
};

struct MLAAttention {
  float* out;
  const float* absorbed;
  const float* queries;
  const float* row;
  const float* rope_table;
  const float* gain;  // of the latent's RMSNorm
  void* cache;
  int32_t storage;  // UINT8 is the packed row of a window layer
  int32_t block_size;
  int32_t heads;
  int32_t latent_dim;
  int32_t query_dim;
  int32_t pairs;
  int32_t interleaved;
  int32_t window;
  int32_t group;  // of a packed row: the values that share a scale,
  float peak_floor;  // and the least magnitude that it is made for
  float norm_eps;
  float scale;
  int32_t cache_group;
};

struct Route {
  float* out;
  const float* x;
  const float* bias;  // or null
  int32_t experts;
  int32_t active;
  int32_t groups;
  int32_t active_groups;
  int32_t softmax;
  float norm_floor;  // 0 leaves the weights unnormalised
  float scale;
  int32_t on_logit_rows;
};

struct Experts {
  float* out;
  const float* x;
  const float* routes;
  const float* residual;  // or null
  float* hidden;
  float* parts;
  const Member* ups;
  const Member* downs;
  int32_t first;  // the number of the first expert that is held
  int32_t count;
  int32_t active;
  int32_t width;
  float norm_eps;
  int32_t on_logit_rows;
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
  const int32_t* starts;  // rank r has columns starts[r] to starts[r + 1]
};

// The other ranks are reached through zeroed memory that they all map, or else through connected sockets.
struct Peers {
  void* memory;
  const int32_t* sockets;  // by rank: the first rank has one to each other, and they have one to it
  int32_t rank;
  int32_t ranks;
};

struct SelectLogitRows {
  float* out;
  const float* x;
  int32_t width;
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
};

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
  const int32_t* recalled;  // for each token, if the ops have a LoadHiddenStates
  int32_t chunk_count;
  int32_t sample_request_count;
  int32_t first_op;
  int32_t end_op;
};

enum Outcome : int32_t { NO_MEMORY, DONE, PEER_LOST };

struct Machine;

#pragma GCC visibility push(default)
extern "C" {
const char* engine_instruction_set();  // null if this CPU cannot run this build
Machine* engine_open(int32_t threads);  // null if the threads cannot start
void engine_close(Machine* machine);
int64_t engine_packed_bytes(const Packed* matrix);
void engine_pack(Machine* machine, const Packed* matrix, const Rows* rows);
void engine_unpack(const Packed* matrix, float* out);  // of a matrix that is not gated
int64_t engine_shared_bytes(int32_t ranks);
void engine_join(Machine* machine, const Peers* peers);
int32_t engine_latent_width(const MLAAttention* op);  // the elements that the kernel takes a cache row to have
void engine_add_embed(Machine* machine, const Embed* op);
void engine_add_ropetable(Machine* machine, const RopeTable* op);
void engine_add_linear(Machine* machine, const Linear* op);
void engine_add_attention(Machine* machine, const Attention* op);
void engine_add_headlinear(Machine* machine, const HeadLinear* op);
void engine_add_rmsnorm(Machine* machine, const RMSNorm* op);
void engine_add_mlaattention(Machine* machine, const MLAAttention* op);
void engine_add_route(Machine* machine, const Route* op);
void engine_add_experts(Machine* machine, const Experts* op);
void engine_add_allreduce(Machine* machine, const AllReduce* op);
void engine_add_gatherlogits(Machine* machine, const GatherLogits* op);
void engine_add_selectlogitrows(Machine* machine, const SelectLogitRows* op);
void engine_add_loadhiddenstates(Machine* machine, const LoadHiddenStates* op);
void engine_add_sample(Machine* machine, const Sample* op);
int32_t engine_step(Machine* machine, const Step* step);
}
#pragma GCC visibility pop
