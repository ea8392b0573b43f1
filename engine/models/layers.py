"""The halves of a layer, which the families share. Each gives `residual` plus its output, summed over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.program.ops import Norm, Value
from engine.program.recorder import Recorder

_LATENT_EPS = 1e-6  # of MLA's inner norms, whatever the config's rms_norm_eps


@dataclass(frozen=True)
class Heads:
    """Attention with KV heads, plain or gated."""

    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    interleaved_rope: bool = False
    rope_in_windows_only: bool = False

    def __call__(
        self, net: Recorder, layer: int, module: str, x: Value, rope_table: Value, norm: Norm, residual: Value | None
    ) -> Value:
        rows = net.plan.fused_qkv(layer)
        biased = [f"{module}.{name}_proj" for name in "qkv" if self.qkv_bias]
        qkv = net.linear(x, {f"{module}.{name}_proj": cut for name, cut in rows.items()}, biased=biased, norm=norm)
        qk_norm = net.head_norms(layer, f"{module}.q_norm", f"{module}.k_norm") if self.qk_norm else None
        turned = net.plan.head_attention(layer).window or not self.rope_in_windows_only
        heads = net.attention(
            layer, qkv, rope_table if turned else None, qk_norm=qk_norm, interleaved=self.interleaved_rope
        )
        own = net.partial(heads, f"{module}.o_proj", rows["q"], bias=self.output_bias, residual=net.once(residual))
        return net.sum(own)


@dataclass(frozen=True)
class Latents:
    """MLA. The low-rank projections are whole on every rank, and the heads are dealt out."""

    bias: bool = False
    interleaved_rope: bool = True

    def __call__(
        self, net: Recorder, layer: int, module: str, x: Value, rope_table: Value, norm: Norm, residual: Value | None
    ) -> Value:
        spec = net.plan.latent_attention(layer)

        def compress(name: str, width: int) -> Value:
            projection = {f"{module}.{name}": width}
            return net.linear(x, projection, biased=projection if self.bias else (), norm=norm)

        rows = net.plan.head_rows(layer, spec.qk_head_dim)
        if spec.q_lora_rank:
            inner = net.norm(f"{module}.q_a_layernorm", spec.q_lora_rank, _LATENT_EPS)
            queries = net.linear(compress("q_a_proj", spec.q_lora_rank), {f"{module}.q_b_proj": rows}, norm=inner)
        else:
            queries = net.linear(x, {f"{module}.q_proj": rows}, norm=norm)
        row = compress("kv_a_proj_with_mqa", spec.kv_lora_rank + spec.qk_rope_head_dim)
        inner = net.norm(f"{module}.kv_a_layernorm", spec.kv_lora_rank, _LATENT_EPS)
        heads = net.latent_attention(
            layer, queries, row, rope_table, norm=inner, expand=f"{module}.kv_b_proj", interleaved=self.interleaved_rope
        )
        columns = net.plan.head_rows(layer, spec.v_head_dim)
        return net.sum(net.partial(heads, f"{module}.o_proj", columns, bias=self.bias, residual=net.once(residual)))


@dataclass(frozen=True)
class Mlp:
    """SwiGLU, or a mixture of such experts with its shared ones, as the layer's spec says."""

    bias: bool = False  # routed experts never have one
    router: str = "gate"
    correction: str | None = None  # the name of the router's correction bias
    correction_shape: Callable[[int], tuple[int, ...]] = lambda experts: (experts,)

    def __call__(self, net: Recorder, layer: int, module: str, x: Value, norm: Norm, residual: Value | None) -> Value:
        spec, total = net.model.layers[layer], net.once(residual)
        if spec.moe:
            shape = self.correction_shape(spec.moe.experts)
            correction = net.tensor(f"{module}.{self.correction}", *shape) if self.correction else None
            routes = net.route(layer, x, f"{module}.{self.router}", norm=norm, bias=correction)
            total = net.experts(layer, x, routes, f"{module}.experts", norm=norm, residual=total)
            if not spec.mlp_size:
                return net.sum(total)
            module = f"{module}.shared_experts"
        columns = net.plan.mlp_columns(layer)
        halves = {f"{module}.gate_proj": columns, f"{module}.up_proj": columns}
        hidden = net.linear(x, halves, biased=halves if self.bias else (), gated=True, norm=norm)
        return net.sum(net.partial(hidden, f"{module}.down_proj", columns, bias=self.bias, residual=total))
