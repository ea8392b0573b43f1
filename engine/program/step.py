"""The input of one step. Token and page arrays are the sequences' own int32 arrays, not copies."""

from array import array
from typing import NamedTuple

from engine.config import CacheGroup, SamplingParams

_GREEDY_BELOW = 1e-5

# A sequence's page table in each cache group: entry i is the page that holds tokens i * block_size onwards.
PageTables = dict[CacheGroup, "array[int]"]
NO_PAGE = -1  # the entry of a page that has left a sliding window. A kernel must not follow it.


class Chunk(NamedTuple):
    """Positions `start` to `stop` of one sequence. The last `logit_rows` of them need logits."""

    tokens: "array[int]"
    pages: PageTables
    start: int
    stop: int
    logit_rows: int


class LogitBias(NamedTuple):
    """Added to the logits of some tokens, each named once."""

    tokens: "array[int]"
    values: "array[float]"


class SampleRequest(NamedTuple):
    """One token to choose from a row of the step's logits, which the choice leaves as they were.

    In order: `allowed`; the bias; the repetition penalty on prompt and output; the frequency and presence penalties
    on the output; temperature; min-p, top-k and top-p, each keeping ties. Then `uniform` picks from the cumulative
    distribution in token order. So the same draw gives the same token in any batch, on any backend. If the bias
    forbids every token that is allowed, the first allowed one is chosen.
    """

    row: int
    params: SamplingParams
    tokens: "array[int]"
    prompt_length: int
    bias: LogitBias
    uniform: float  # in [0, 1)
    # Token t is allowed if bit t % 32 of little-endian word t // 32 is set. Tokens past the end are not.
    allowed: bytes | None = None
    draft_token: int = -1  # a draft. The next draw supposes that this one gives it, and if not gives -1.

    @property
    def temperature(self) -> float:
        """0 is greedy, and so is a temperature that is too low to divide by."""
        temperature = self.params.temperature
        return 0 if temperature < _GREEDY_BELOW else temperature


_GREEDY, _NONE = SamplingParams(temperature=0), LogitBias(array("i"), array("f"))


def greedy_sample_requests(rows: int) -> list[SampleRequest]:
    """Draws that take each row's highest logit."""
    return [SampleRequest(row, _GREEDY, _NONE.tokens, 0, _NONE, 0.0) for row in range(rows)]
