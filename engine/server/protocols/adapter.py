"""What an API provides for each request that runs the model. RequestRunner does everything else."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.frontend.events import PromptUpdate
from engine.frontend.output_processor import EngineRequest
from engine.frontend.outputs import PromptInfo
from engine.frontend.tool_parsers.reply_parser import ReplyFormat


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """One HTTP request, translated out of its protocol."""

    engine_requests: Sequence[EngineRequest]  # one for each prompt; they share their sampling parameters and grammar
    stream: bool
    reply_format: ReplyFormat | None = None  # None leaves the output unparsed, so all of it is text
    prompt_only: bool = False  # the client wants the prompt's logprobs, and no output tokens


class GenerationAdapter(ABC):
    """Translates one request body into a GenerationRequest, and that request's output events into its response.

    The constructor checks the body and sets `request`. It runs on a worker thread, and so may the other methods.
    """

    request: GenerationRequest

    @abstractmethod
    def write_response(self, updates: Sequence[PromptUpdate]) -> bytes:
        """Returns the JSON of a response that is not streamed. Each prompt has one update, with all of its output."""

    @abstractmethod
    def write_stream_events(self, updates: Sequence[PromptUpdate], *, is_last: bool) -> bytes:
        """Returns the server-sent events for the next updates of a stream. There is at least one update."""


class PoolingAdapter(ABC):
    """Does the same for a pooling model. The constructor sets `engine_requests`. All methods run on worker threads."""

    engine_requests: Sequence[EngineRequest]

    @abstractmethod
    def response(self, request_id: str, results: Sequence[PromptInfo]) -> dict[str, Any]:
        """Returns the response's JSON object, given one result for each of `engine_requests`."""
