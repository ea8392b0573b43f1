"""The input of one step. Token arrays and page tables are the sequences' own int32 arrays, not copies."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.config import CacheGroup, SamplingParams

_GREEDY_BELOW_TEMPERATURE = 1e-5

# A sequence's page table in each cache group: entry i is the page that holds tokens i * block_size onwards.
PageTables = dict[CacheGroup, "array[int]"]
NO_PAGE = -1  # the entry of a page that has left a sliding window. A kernel must not follow it.
NO_ADAPTER = 0
NO_SECOND_SEGMENT = 2**31 - 1


class Chunk(NamedTuple):
    """Positions `start` to `stop` of one sequence. The last `logit_rows` of them need logits."""

    tokens: "array[int]"  # indexed by position. A backend may read only those from `start` to `stop`.
    pages: PageTables
    start: int
    stop: int
    logit_rows: int
    adapter: int = NO_ADAPTER  # the id of a LoRA adapter that the backend has loaded
    second_segment: int = NO_SECOND_SEGMENT  # in a pair of texts, the first position whose token type is 1


class LogitBias(NamedTuple):
    """Values that are added to the logits of some tokens. No token is listed twice."""

    tokens: "array[int]"
    values: "array[float]"


class SampleRequest(NamedTuple):
    """Asks for one token from a row of the step's logits. Sampling does not modify the logits.

    Every backend applies these steps in this order:

    1. the `allowed` mask, and then the bias;
    2. the repetition penalty, on prompt and output; the frequency and presence penalties, on the output;
    3. the temperature; then min-p, top-k and top-p, each of which keeps ties;
    4. the choice: `uniform` is looked up in the cumulative distribution, in token order.

    So the same logits give the same token in any batch. If the bias forbids every allowed token, the first is chosen.
    """

    row: int
    params: SamplingParams
    tokens: "array[int]"  # the prompt and the output so far. A backend may use them only for penalties.
    prompt_length: int
    bias: LogitBias
    uniform: float  # a random number in [0, 1)
    # Token t is allowed if bit t % 32 of little-endian word t // 32 is set. Tokens past the end are not.
    allowed: bytes | None = None
    # If this is not -1, the next request assumes that this one gives this token, and otherwise has the result -1.
    draft_token: int = -1

    @property
    def temperature(self) -> float:
        """0 means greedy. A temperature that is too low to divide by counts as 0."""
        temperature = self.params.temperature
        return 0 if temperature < _GREEDY_BELOW_TEMPERATURE else temperature

    @property
    def has_penalties(self) -> bool:
        params = self.params
        return params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0


class InputRows(NamedTuple):
    """Vectors that a batch gives for some of its tokens, such as an image's features."""

    rows: Sequence[int]  # indices among all tokens of the batch
    values: Any  # a float32 NumPy matrix with a row for each. The scheduler imports this module, and never NumPy.


class Batch(NamedTuple):
    """All that one run of a program takes. The logits have the chunks' `logit_rows`, in the order of the chunks."""

    chunks: Sequence[Chunk]
    sample_requests: Sequence[SampleRequest]
    # For a program that loads hidden states, as the MTP layer does: the saved row for each token of the batch. The
    # main program saves a row for each of its tokens, and the MTP layer one for each of its rows of logits.
    hidden_state_rows: Sequence[int] = ()
    input_embeddings: InputRows | None = None


_GREEDY = SamplingParams(temperature=0)
_NO_BIAS = LogitBias(array("i"), array("f"))


def greedy_sample_requests(num_rows: int) -> list[SampleRequest]:
    """Returns requests for the token with the highest logit in each row."""
    return [SampleRequest(row, _GREEDY, array("i"), 0, _NO_BIAS, 0.0) for row in range(num_rows)]
