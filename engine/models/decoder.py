"""The pre-norm decoder that the families share. A dense layer on one rank is five ops."""

from dataclasses import dataclass, field

from engine.models.layers import Heads, Latents, Mlp
from engine.program.ops import Value
from engine.program.recorder import Recorder

WINDOW_KEYS = ("sliding_window", "layer_types")


@dataclass(frozen=True)
class Decoder:
    attention: Heads | Latents = field(default_factory=Heads)
    mlp: Mlp = field(default_factory=Mlp)
    embedding_scale: float = 1.0
    head_bias: bool = False

    def forward(self, net: Recorder) -> Value:
        x, angles = net.embed("model.embed_tokens", self.embedding_scale), net.angles()
        layers = range(len(net.model.layers))
        for layer in layers:
            block = f"model.layers.{layer}"
            x = self.attend(net, layer, block, x, angles)
            x = self.feed_forward(net, layer, block, net.select(x) if layer == layers[-1] else x)
        head = "model.embed_tokens" if net.model.tied_embeddings else "lm_head"
        return net.logits(
            x, head, norm=net.norm("model.norm", x.width), bias="lm_head.bias" if self.head_bias else None
        )

    def attend(self, net: Recorder, layer: int, block: str, x: Value, angles: Value) -> Value:
        norm = net.norm(f"{block}.input_layernorm", x.width)
        return self.attention(net, layer, f"{block}.self_attn", x, angles, norm, residual=x)

    def feed_forward(self, net: Recorder, layer: int, block: str, x: Value) -> Value:
        norm = net.norm(f"{block}.post_attention_layernorm", x.width)
        return self.mlp(net, layer, f"{block}.mlp", x, norm, residual=x)
