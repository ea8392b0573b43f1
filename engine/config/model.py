"""The dimensions of a model, in terms that do not depend on its family. Each family in `models/` fills them in."""

from dataclasses import dataclass, replace

from engine.config.errors import EngineError
from engine.config.moe import MoEConfig
from engine.config.pooling import PoolingConfig
from engine.config.rope import RopeConfig

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 4096
MAX_MODEL_EXPERTS = 2**16


@dataclass(frozen=True)
class HeadAttention:
    """Multi-head or grouped-query attention: each KV head has keys and values, which its query heads share."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores before the softmax
    window: int | None = None  # with a sliding window, a token attends to this many tokens, itself included
    gated: bool = False  # the QKV projection also produces an output gate for each query head
    causal: bool = True  # otherwise each token attends to its whole sequence, which one step must then compute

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
    """Multi-head latent attention (MLA): all heads read one compressed row for each token."""

    heads: int
    kv_lora_rank: int
    qk_rope_head_dim: int
    qk_nope_head_dim: int
    v_head_dim: int
    scale: float  # multiplies the scores before the softmax
    q_lora_rank: int | None = None
    window: int | None = None

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim


@dataclass(frozen=True)
class LinearAttention:
    """A recurrent layer, the gated delta net. It keeps a state of fixed size in place of keys and values."""

    heads: int  # the number of key heads, each of which is also a query head
    values_per_key: int  # the value heads that each key head has
    key_dim: int
    value_dim: int
    conv_kernel: int  # the tokens that the causal convolution over queries, keys and values spans
    window: None = None

    @property
    def channels_per_head(self) -> int:
        """The width of one key head's query, key and values together."""
        return 2 * self.key_dim + self.values_per_key * self.value_dim

    @property
    def state_per_head(self) -> int:
        """The numbers in one key head's state: the convolution's earlier inputs, and a matrix for each value head."""
        return (self.conv_kernel - 1) * self.channels_per_head + self.values_per_key * self.key_dim * self.value_dim


@dataclass(frozen=True)
class LayerConfig:
    attention: HeadAttention | LatentAttention | LinearAttention
    # The intermediate size of the dense MLP. In an MoE layer it is that of all shared experts together, and may be 0.
    mlp_size: int
    moe: MoEConfig | None = None


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    rope: RopeConfig  # NO_ROPE in a model with learned positions
    norm_eps: float
    tied_embeddings: bool
    has_mtp: bool = False  # the last of `layers` is then the multi-token prediction layer, which only drafts
    pooling: PoolingConfig | None = None  # None for a model that generates tokens

    def __post_init__(self) -> None:
        num_experts = sum(layer.moe.experts for layer in self.layers if layer.moe)
        if num_experts > MAX_MODEL_EXPERTS:
            raise EngineError(f"the model has {num_experts} experts in all; expected at most {MAX_MODEL_EXPERTS}")

    @property
    def num_hidden_layers(self) -> int:
        """The number of layers without the MTP layer, which is also the MTP layer's index."""
        return len(self.layers) - self.has_mtp

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer keeps a recurrent state."""
        return any(isinstance(layer.attention, LinearAttention) for layer in self.layers)

    @property
    def is_encoder(self) -> bool:
        """Whether tokens attend to later tokens too."""
        return any(isinstance(layer.attention, HeadAttention) and not layer.attention.causal for layer in self.layers)

    def for_context_length(self, max_model_len: int | None) -> "ModelConfig":
        """Returns the model with LongRoPE's frequencies for long contexts, if it has them and the length needs them."""
        long_rope = self.rope.long_context
        if long_rope is None or max_model_len is None or max_model_len <= self.max_positions:
            return self
        return replace(self, rope=long_rope, max_positions=long_rope.scaled_length)
