// The end of every GEMM: the bias, any LoRA update, the activation and the residual are applied to the sums.
#pragma once

#include "formats.h"

// Returns the standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun (error below 1e-7).
INLINE Floats normal_cdf(Floats x) {
  const Floats z = abs(x) * .70710678f;
  const Floats t = 1 / fma(z, splat(.3275911f), splat(1));
  const Floats series = polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -.284496736f, .254829592f);
  const Floats tail = series * t * exp(-z * z) * .5f;
  return x < 0 ? tail : 1 - tail;
}

// Returns f(gate) * up, for the function f that config/activation.py describes.
INLINE Floats activate(const Activation& activation, Floats gate, Floats up) {
  switch (activation.kind) {
    case SILU: return gate / (1 + exp(-gate)) * up;
    case GELU: return gate * normal_cdf(gate) * up;
    case GELU_TANH: return gate * sigmoid(1.5957691f * (gate + .044715f * gate * gate * gate)) * up;
    case TANH: return (2 * sigmoid(2 * gate) - 1) * up;
    default:
      gate = min(gate, splat(activation.limit));
      return gate * sigmoid(gate * activation.alpha) * (clamp(up, -activation.limit, activation.limit) + 1);
  }
}

// The cache lines of a strip's outputs and residuals were probably last used by another core.
INLINE void prefetch_output(const Gemm& gemm, int token, int first_row) {
  UNROLL for (int i = 0; i < kPanels * kLanes; i += kFloatsPerCacheLine) {
    size_t offset = token * gemm.out_stride + first_row + (i < rows_per_strip(gemm.op.matrix) ? i : 0);
    __builtin_prefetch(gemm.op.out + offset, 1);
    if (gemm.op.residual) __builtin_prefetch(gemm.op.residual + offset);
  }
}

// Finishes the outputs of one strip for `num_tokens` tokens. `mean_dots` has a number for each token of the GEMM, which
// is added to all of that token's sums, or is null.
__attribute__((noinline)) inline void finish_outputs(const Gemm& gemm, const Floats (*sums)[kPanels], int num_tokens,
                                                     int first_token, int first_row, const float* mean_dots) {
  const Linear& op = gemm.op;
  const int rows = op.matrix.rows, end_row = std::min(rows, first_row + rows_per_strip(op.matrix));
  const bool gated = op.matrix.gated;
  const Activation activation = op.activation;
  const float* const residual = op.residual;
  const float* const lora_update = op.lora_update;
  float* const out = op.out;
  const size_t out_stride = gemm.out_stride;
  for (int p = 0, row = first_row; row < end_row; ++p, row += kLanes) {
    const int remaining = rows - row;
    const Floats bias = op.bias ? load(op.bias + row, remaining) : Floats{};
    const Floats up_bias = op.bias && gated ? load(op.bias + rows + row, remaining) : Floats{};
    for (int t = 0; t < num_tokens; ++t) {
      const size_t offset = (first_token + t) * out_stride + row;
      const float mean_dot = mean_dots ? mean_dots[first_token + t] : 0;
      Floats y = sums[t][p] + mean_dot + bias;
      Floats up = gated ? sums[t][1] + mean_dot + up_bias : splat(1);
      if (lora_update) {
        const float* update = lora_update + (first_token + t) * out_stride * (1 + gated) + row;
        y += load(update, remaining);
        if (gated) up += load(update + rows, remaining);
      }
      if (activation.kind != IDENTITY) y = activate(activation, y, up);
      if (residual) y += load(residual + offset, remaining);
      store(out + offset, y, remaining);
    }
  }
}
