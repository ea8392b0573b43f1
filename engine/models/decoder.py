"""The pre-norm decoder that the dense families share: five ops a layer."""

from dataclasses import dataclass

from engine.program.ops import Value
from engine.program.recorder import Recorder

WINDOW_KEYS = ("sliding_window", "layer_types")


@dataclass(frozen=True)
class Decoder:
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    interleaved_rope: bool = False

    def forward(self, net: Recorder) -> Value:
        x, angles = net.embed("model.embed_tokens"), net.angles()
        layers = range(len(net.model.layers))
        for layer in layers:
            x = self.attention(net, layer, x, angles)
            x = self.mlp(net, layer, net.select(x) if layer == layers[-1] else x)
        head = "model.embed_tokens" if net.model.tied_embeddings else "lm_head"
        return net.logits(x, head, norm=net.norm("model.norm", x.width))

    def attention(self, net: Recorder, layer: int, x: Value, angles: Value) -> Value:
        block, module = f"model.layers.{layer}", f"model.layers.{layer}.self_attn"
        projections = {f"{module}.{part.projection}_proj": len(part.source) for part in net.plan.fused_qkv(layer)}
        qkv = net.linear(x, projections, bias=self.qkv_bias, norm=net.norm(f"{block}.input_layernorm", x.width))
        qk_norm = net.head_norms(layer, f"{module}.q_norm", f"{module}.k_norm") if self.qk_norm else None
        heads = net.attention(layer, qkv, angles, qk_norm=qk_norm, interleaved=self.interleaved_rope)
        return net.linear(heads, {f"{module}.o_proj": x.width}, bias=self.output_bias, residual=x)

    def mlp(self, net: Recorder, layer: int, x: Value) -> Value:
        block, size = f"model.layers.{layer}", len(net.plan.mlp_columns(layer))
        projections = {f"{block}.mlp.gate_proj": size, f"{block}.mlp.up_proj": size}
        norm = net.norm(f"{block}.post_attention_layernorm", x.width)
        hidden = net.linear(x, projections, gated=True, bias=self.mlp_bias, norm=norm)
        return net.linear(hidden, {f"{block}.mlp.down_proj": x.width}, bias=self.mlp_bias, residual=x)
