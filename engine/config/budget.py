"""Defines how many tokens one sequence and one step may hold, draft tokens included, for each role of a node."""

from dataclasses import dataclass
from typing import Literal, get_args

from engine.config.errors import EngineError, check_choice, check_integer

# A mixed node serves whole requests. The other two roles are the halves of disaggregated prefill.
Role = Literal["mixed", "prefill", "decode"]

DEFAULT_MAX_NUM_SEQS = 64
DEFAULT_MAX_NUM_BATCHED_TOKENS = 512
DEFAULT_STEP_TIMEOUT = 600  # seconds


@dataclass(frozen=True)
class StepBudget:
    """The limits of one step. The backends' buffers, page reservation and the scheduler all take their sizes here."""

    max_num_seqs: int
    max_num_batched_tokens: int
    num_speculative_tokens: int = 0
    role: Role = "mixed"
    # The most prompt tokens whose logprobs one step computes. Each needs a row of logits as wide as the vocabulary.
    max_prompt_logprob_tokens: int = 64

    def __post_init__(self) -> None:
        check_integer("max_num_seqs", self.max_num_seqs, 1)
        check_integer("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_integer("num_speculative_tokens", self.num_speculative_tokens, 0)
        check_integer("max_prompt_logprob_tokens", self.max_prompt_logprob_tokens, 1)
        check_choice("the node's role", self.role, get_args(Role))
        if self.role != "decode" and self.max_decode_tokens > self.max_num_batched_tokens:
            raise EngineError(
                f"{self.max_num_seqs} sequences of {self.tokens_per_seq} token(s) per step need "
                f"{self.max_decode_tokens} tokens, but max_num_batched_tokens is {self.max_num_batched_tokens}; "
                f"set {' or '.join(self._settings_that_would_fit())}"
            )

    @classmethod
    def with_defaults(
        cls, max_num_seqs: int | None, max_num_batched_tokens: int | None, num_drafts: int, role: Role = "mixed"
    ) -> "StepBudget":
        """Fills in the limits that the user left out. A default is adjusted to fit the limit that the user gave."""
        # A decode node's budget has no token limit to check, so it can say what the sequences need.
        decode_only = cls(max_num_seqs or DEFAULT_MAX_NUM_SEQS, 1, num_drafts, "decode")
        if not max_num_seqs:
            max_num_seqs = DEFAULT_MAX_NUM_SEQS
            if max_num_batched_tokens:
                num_seqs_that_fit = max_num_batched_tokens // decode_only.tokens_per_seq
                max_num_seqs = max(min(max_num_seqs, num_seqs_that_fit), 1)
        if not max_num_batched_tokens:
            max_num_batched_tokens = max(DEFAULT_MAX_NUM_BATCHED_TOKENS, decode_only.max_decode_tokens)
        return cls(max_num_seqs, max_num_batched_tokens, num_drafts, role)

    @property
    def tokens_per_seq(self) -> int:
        """The most tokens that a decoding sequence adds to a step: its last token and its draft tokens."""
        return self.num_speculative_tokens + 1

    @property
    def max_decode_tokens(self) -> int:
        """The number of tokens in a step in which `max_num_seqs` sequences are decoding."""
        return self.max_num_seqs * self.tokens_per_seq

    @property
    def max_step_tokens(self) -> int:
        """The number of tokens in the largest step that this node can run."""
        if self.role == "decode":
            return self.max_decode_tokens
        return self.max_num_batched_tokens

    @property
    def max_logit_rows(self) -> int:
        """The most tokens of one step that can need logits."""
        return min(self.max_step_tokens, self.max_decode_tokens + self.max_prompt_logprob_tokens)

    def _settings_that_would_fit(self) -> list[str]:
        """Returns the changes, each to one option, with which all sequences could decode in one step."""
        settings = [f"max_num_batched_tokens >= {self.max_decode_tokens}"]
        num_seqs_that_fit = self.max_num_batched_tokens // self.tokens_per_seq
        if num_seqs_that_fit:
            settings.append(f"max_num_seqs <= {num_seqs_that_fit}")
        tokens_per_seq_that_fit = self.max_num_batched_tokens // self.max_num_seqs
        if tokens_per_seq_that_fit:
            settings.append(f"num_speculative_tokens <= {tokens_per_seq_that_fit - 1}")
        return settings
