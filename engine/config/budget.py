"""StepBudget: how many tokens one sequence and one step may hold, drafts included, for each node role."""

from dataclasses import dataclass
from typing import Literal, get_args

from engine.config.errors import EngineError, check_choice, check_integer

Role = Literal["mixed", "prefill", "decode"]
DEFAULT_MAX_NUM_SEQS, DEFAULT_MAX_NUM_BATCHED_TOKENS = 64, 512
DEFAULT_STEP_TIMEOUT = 600  # seconds


@dataclass(frozen=True)
class StepBudget:
    """Buffers, page reservation and the scheduler all take their sizes from here."""

    max_num_seqs: int
    max_num_batched_tokens: int
    num_speculative_tokens: int = 0
    role: Role = "mixed"
    # Prompt tokens whose logprobs one step may compute. Each costs a row as wide as the vocabulary.
    max_prompt_logprob_tokens: int = 64

    def __post_init__(self) -> None:
        check_integer("max_num_seqs", self.max_num_seqs, 1)
        check_integer("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_integer("num_speculative_tokens", self.num_speculative_tokens, 0)
        check_integer("max_prompt_logprob_tokens", self.max_prompt_logprob_tokens, 1)
        check_choice("the node's role", self.role, get_args(Role))
        if self.role != "decode" and self.max_decode_tokens > self.max_num_batched_tokens:
            raise EngineError(
                f"{self.max_num_seqs} sequences of {self.tokens_per_seq} token(s) a step need "
                f"{self.max_decode_tokens} tokens, but max_num_batched_tokens is {self.max_num_batched_tokens}; "
                f"set {' or '.join(self._remedies())}"
            )

    @classmethod
    def with_defaults(cls, seqs: int | None, tokens: int | None, drafts: int, role: Role = "mixed") -> "StepBudget":
        """A default gives way to whichever of the two limits was chosen."""
        wanted = cls(seqs or DEFAULT_MAX_NUM_SEQS, 1, drafts, "decode")
        if tokens and not seqs:
            seqs = max(min(DEFAULT_MAX_NUM_SEQS, tokens // wanted.tokens_per_seq), 1)
        return cls(
            seqs or DEFAULT_MAX_NUM_SEQS,
            tokens or max(DEFAULT_MAX_NUM_BATCHED_TOKENS, wanted.max_decode_tokens),
            drafts,
            role,
        )

    @property
    def tokens_per_seq(self) -> int:
        """What a decoding sequence puts into a step: its last token and its drafts, whatever made them."""
        return self.num_speculative_tokens + 1

    @property
    def max_decode_tokens(self) -> int:
        """A step in which every slot is decoding."""
        return self.max_num_seqs * self.tokens_per_seq

    @property
    def max_step_tokens(self) -> int:
        """The largest step that this node can run."""
        if self.role == "decode":
            return self.max_decode_tokens
        return self.max_num_batched_tokens

    @property
    def max_logit_rows(self) -> int:
        """The most tokens of one step that can need logits."""
        return min(self.max_step_tokens, self.max_decode_tokens + self.max_prompt_logprob_tokens)

    def _remedies(self) -> list[str]:
        remedies = [f"max_num_batched_tokens >= {self.max_decode_tokens}"]
        if seqs := self.max_num_batched_tokens // self.tokens_per_seq:
            remedies.append(f"max_num_seqs <= {seqs}")
        if tokens := self.max_num_batched_tokens // self.max_num_seqs:
            remedies.append(f"num_speculative_tokens <= {tokens - 1}")
        return remedies
