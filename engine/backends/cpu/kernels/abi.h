// What Python and the kernels exchange. abi.py reads this file: keep to one field or function a line.
// Python owns every buffer and checks every size. Matrices of values are dense float rows.
#pragma once

#include <cstdint>

enum Storage : int32_t { FLOAT32, FLOAT16, BFLOAT16, WINT8, WINT4 };

// A matrix in the layout of formats.h. A gated one is a gate and an up projection of `rows` rows each.
struct Packed {
  void* data;
  int32_t storage;
  int32_t rows;
  int32_t columns;
  int32_t gated;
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
};

struct Angles {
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

struct Attention {
  float* out;
  const float* qkv;
  const float* angles;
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
};

struct Select {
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
  const int32_t* pages;
  int32_t start;
  int32_t stop;
  int32_t logit_rows;
};

struct Draw {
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

struct Machine;

#pragma GCC visibility push(default)
extern "C" {
const char* engine_instruction_set();  // null if this CPU cannot run this build
Machine* engine_open(int32_t threads);  // null if the threads cannot start
void engine_close(Machine* machine);
int64_t engine_packed_bytes(const Packed* matrix);
void engine_pack(Machine* machine, const Packed* matrix, const Rows* rows);
void engine_add_embed(Machine* machine, const Embed* op);
void engine_add_angles(Machine* machine, const Angles* op);
void engine_add_linear(Machine* machine, const Linear* op);
void engine_add_attention(Machine* machine, const Attention* op);
void engine_add_select(Machine* machine, const Select* op);
void engine_add_sample(Machine* machine, const Sample* op);
int32_t engine_step(Machine* machine, const Chunk* chunks, int32_t chunk_count, Draw* draws, int32_t draw_count);
}
#pragma GCC visibility pop
