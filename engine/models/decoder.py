"""The pre-norm decoder that the families share. A dense layer on one rank is five ops."""

from dataclasses import dataclass, field
from typing import NamedTuple

from engine.models.layers import Heads, Latents, Mlp
from engine.program.ops import Norm, Value
from engine.program.recorder import Recorder

WINDOW_KEYS = ("sliding_window", "layer_types")
_EMBEDDING = "model.embed_tokens"


class MtpNames(NamedTuple):
    """The modules of a family's MTP layer, in which `{}` stands for the number of the model's own layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    final_norm: str


@dataclass(frozen=True)
class Decoder:
    attention: Heads | Latents = field(default_factory=Heads)
    mlp: Mlp = field(default_factory=Mlp)
    embedding_scale: float = 1.0
    head_bias: bool = False

    def forward(self, net: Recorder, mtp: MtpNames | None) -> None:
        x, rope_table = net.embed(_EMBEDDING, self.embedding_scale), net.rope_table()
        layers = range(len(net.model.layers) - net.model.has_mtp)
        for layer in layers:
            block = f"model.layers.{layer}"
            x = self.attend(net, layer, block, x, rope_table)
            x = self.feed_forward(net, layer, block, net.select(x) if layer == layers[-1] and not mtp else x)
        norm = net.norm("model.norm", x.width)
        if mtp:  # which reads the hidden state of every token
            net.keep(x, norm)
            x = net.select(x)
        self._choose(net, x, norm)
        if mtp:
            self._draft(net, len(layers), MtpNames(*(name.format(len(layers)) for name in mtp)))

    def _draft(self, net: Recorder, layer: int, names: MtpNames) -> None:
        """From a hidden state and the token after it to the token after that. It shares the embedding and the head."""
        width = net.model.hidden_size
        embedding = net.embed(_EMBEDDING, self.embedding_scale), net.norm(names.embedding_norm, width)
        x = net.blend(names.projection, embedding, (net.recall(), net.norm(names.hidden_norm, width)))
        x = self.feed_forward(
            net, layer, names.block, net.select(self.attend(net, layer, names.block, x, net.rope_table()))
        )
        norm = net.norm(names.final_norm, width)
        net.keep(x, norm)
        self._choose(net, x, norm)

    def _choose(self, net: Recorder, x: Value, norm: Norm) -> None:
        head = _EMBEDDING if net.model.tied_embeddings else "lm_head"
        net.sample(net.logits(x, head, norm=norm, bias="lm_head.bias" if self.head_bias else None))

    def attend(self, net: Recorder, layer: int, block: str, x: Value, rope_table: Value) -> Value:
        norm = net.norm(f"{block}.input_layernorm", x.width)
        return self.attention(net, layer, f"{block}.self_attn", x, rope_table, norm, residual=x)

    def feed_forward(self, net: Recorder, layer: int, block: str, x: Value) -> Value:
        norm = net.norm(f"{block}.post_attention_layernorm", x.width)
        return self.mlp(net, layer, f"{block}.mlp", x, norm, residual=x)
