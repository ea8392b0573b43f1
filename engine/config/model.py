"""ModelConfig: each layer's kind and dimensions, read from a checkpoint's config."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.config.errors import EngineError, check_choice
from engine.config.json_config import JsonConfig
from engine.config.moe import MoEConfig
from engine.config.rope import RopeConfig

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 4096
MAX_MODEL_EXPERTS = 2**16


@dataclass(frozen=True)
class HeadAttention:
    """Keys and values kept per KV head, each shared by a group of query heads."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None  # a token sees this many tokens, itself included
    gated: bool  # the projection also gives an output gate for each query head

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            divisors = [count for count in range(1, self.heads + 1) if self.heads % count == 0]
            raise EngineError(
                f"{self.kv_heads} KV heads cannot be shared evenly by {self.heads} query heads; "
                f"num_key_value_heads could be {', '.join(map(str, divisors))}"
            )

    def kv_head_of(self, query_head: int) -> int:
        return query_head // (self.heads // self.kv_heads)


@dataclass(frozen=True)
class LatentAttention:
    """MLA: every head reads one compressed row a token."""

    heads: int
    kv_lora_rank: int
    qk_rope_head_dim: int
    qk_nope_head_dim: int
    v_head_dim: int
    q_lora_rank: int | None = None
    window: int | None = None

    @classmethod
    def from_config(cls, config: JsonConfig, heads: int, window: int | None) -> "LatentAttention":
        keys = "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"
        latent, rope, plain, value = (config.integer(key, most=MAX_HEAD_DIM) for key in keys)
        query = config.integer("q_lora_rank") if "q_lora_rank" in config else None
        return cls(heads, latent, rope, plain, value, query, window)

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim


@dataclass(frozen=True)
class LayerConfig:
    attention: HeadAttention | LatentAttention
    mlp_size: int  # of the MLP that every token passes: beside a mixture, its shared experts as one, or 0
    moe: MoEConfig | None = None


# From a config and a layer's number: its mixture and how many shared experts lie beside it, or None if it is dense.
ReadMoEConfig = Callable[[JsonConfig, int], tuple[MoEConfig, int] | None]


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    rope: RopeConfig
    norm_eps: float
    tied_embeddings: bool
    has_mtp: bool  # the last of `layers` is then the MTP layer, which only drafts

    def __post_init__(self) -> None:
        if (experts := sum(layer.moe.experts for layer in self.layers if layer.moe)) > MAX_MODEL_EXPERTS:
            raise EngineError(f"the model has {experts} experts in all; expected at most {MAX_MODEL_EXPERTS}")
        attention, turned = self.layers[0].attention, 2 * len(self.rope.frequencies)
        if isinstance(attention, LatentAttention) and turned != attention.qk_rope_head_dim:
            raise EngineError(
                f"RoPE would turn {turned} dimensions, but MLA turns all {attention.qk_rope_head_dim} of "
                "qk_rope_head_dim; leave out partial_rotary_factor"
            )

    @classmethod
    def from_config(
        cls, config: JsonConfig, *, gated: bool = False, moe: ReadMoEConfig | None = None, mtp: bool = False
    ) -> "ModelConfig":
        """`gated` is the family's to say, since configs do not record it. So is `mixture`: each has its own keys."""
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads", most=MAX_HEADS)
        latent = "kv_lora_rank" in config
        if latent:
            head_dim = config.integer("qk_rope_head_dim", most=MAX_HEAD_DIM)
        else:
            head_dim = config.integer("head_dim", hidden // heads, most=MAX_HEAD_DIM)

        def attention(window: int | None) -> HeadAttention | LatentAttention:
            if latent:
                return LatentAttention.from_config(config, heads, window)
            return HeadAttention(heads, config.integer("num_key_value_heads", heads), head_dim, window, gated)

        def layer(number: int, window: int | None) -> LayerConfig:
            if moe and (found := moe(config, number)):
                routed, shared = found
                return LayerConfig(attention(window), shared * routed.size, routed)
            return LayerConfig(attention(window), config.integer("intermediate_size"))

        windows = (config.integer("sliding_window") if slides else None for slides in _sliding_layers(config, mtp))
        rope = RopeConfig.from_config(config, head_dim)
        return cls(
            vocab_size=config.integer("vocab_size"),
            hidden_size=hidden,
            layers=tuple(layer(number, window) for number, window in enumerate(windows)),
            max_positions=_max_positions(config, rope),
            rope=rope,
            norm_eps=config.number("rms_norm_eps", 1e-6),
            tied_embeddings=config.flag("tie_word_embeddings"),
            has_mtp=mtp,
        )


def _max_positions(config: JsonConfig, rope: RopeConfig) -> int:
    positions = max(config.integer("max_position_embeddings"), rope.scaled_length)
    if "dual_chunk_attention_config" in config:  # as in Qwen2.5-1M. Within its first chunk, it is ordinary attention.
        chunks = config.section("dual_chunk_attention_config")
        size = chunks.integer("chunk_size")
        return min(positions, size - chunks.integer("local_size", 0, least=0, most=size - 1))
    return positions


def _sliding_layers(config: JsonConfig, mtp: bool) -> list[bool]:
    """Whether each layer has a window, from whichever spelling the config uses."""
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    for key, full, sliding in ("window_attn_skip_freq", 0, 1), ("layer_types", "full_attention", "sliding_attention"):
        if key in config:
            kinds = config.items(key)[: count + mtp]  # entries past the last layer belong to MTP layers
            if len(kinds) < count:
                raise EngineError(
                    f"{config.name(key)} has {len(kinds)} entries; expected one for each of {count} layers"
                )
            for kind in kinds:
                check_choice(f"an entry of {config.name(key)}", kind, (full, sliding))
            return [kind == sliding for kind in kinds] + [False] * (count + mtp - len(kinds))
    if "kv_lora_rank" in config or "sliding_window" not in config or not config.flag("use_sliding_window", True):
        return [False] * (count + mtp)
    return [layer >= config.integer("max_window_layers", 0, least=0) for layer in range(count + mtp)]
