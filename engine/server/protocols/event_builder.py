"""Turns the engine core's output for one HTTP request into protocol-neutral events."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from engine.frontend.events import ChoiceUpdate, Finish, OutputEvent, PromptUpdate, TextDelta
from engine.frontend.outputs import CompletionOutput, Logprobs, PromptInfo
from engine.frontend.tool_parsers.reply_parser import ReplyParser
from engine.server.core.output_collector import CollectedDelta
from engine.server.protocols.adapter import GenerationRequest


class EventBuilder:
    """A stream and a whole response have the same content, because a ReplyParser cannot tell where a piece ends."""

    def __init__(self, request: GenerationRequest) -> None:
        self._reply_format = request.reply_format
        self._choices_per_prompt = request.engine_requests[0].params.n
        self._parsers: dict[int, ReplyParser] = {}  # by the index of the choice

    def stream_updates(self, deltas: Sequence[CollectedDelta]) -> list[PromptUpdate]:
        """Returns one update for each of the next deltas of a stream."""
        updates = []
        for delta, usage in deltas:
            choices = [self._choice_update(delta.prompt_index, output) for output in delta.outputs]
            updates.append(PromptUpdate(delta.prompt_index, delta.prompt_info, choices, usage))
        return updates

    def whole_updates(self, deltas: Sequence[CollectedDelta]) -> list[PromptUpdate]:
        """Takes all the deltas of a finished request, and returns one update for each prompt, in order."""
        prompt_infos: dict[int, PromptInfo] = {}
        pieces: dict[tuple[int, int], list[CompletionOutput]] = defaultdict(list)
        for delta, _ in deltas:
            if delta.prompt_info:
                prompt_infos[delta.prompt_index] = delta.prompt_info
            for output in delta.outputs:
                pieces[delta.prompt_index, output.index].append(output)

        updates = []
        for prompt_index in sorted(prompt_infos):
            choices = []
            for completion_index in range(self._choices_per_prompt):
                output = _concatenate(pieces[prompt_index, completion_index])
                choices.append(self._choice_update(prompt_index, output))
            updates.append(PromptUpdate(prompt_index, prompt_infos[prompt_index], choices, deltas[-1].usage))
        return updates

    def _choice_update(self, prompt_index: int, output: CompletionOutput) -> ChoiceUpdate:
        choice_index = prompt_index * self._choices_per_prompt + output.index
        events: list[OutputEvent] = []
        has_called_tools = False
        if self._reply_format:
            if choice_index not in self._parsers:
                self._parsers[choice_index] = ReplyParser(self._reply_format)
            parser = self._parsers[choice_index]
            events = parser.push(output.text, last=output.finish_reason is not None)
            has_called_tools = parser.num_calls > 0
            if output.stop_reason is not None and not parser.last_call_is_valid_json():
                has_called_tools = False  # the client's own stop has cut the call short, so it must not be run
        elif output.text:
            events.append(TextDelta(output.text))

        if output.finish_reason == "stop" and has_called_tools:
            events.append(Finish("tool_calls", output.stop_reason))
        elif output.finish_reason:
            assert output.finish_reason != "error", "RequestOutputCollector fails the whole request for an error"
            events.append(Finish(output.finish_reason, output.stop_reason))
        return ChoiceUpdate(choice_index, output.token_ids, output.logprobs, events)


def _concatenate(pieces: list[CompletionOutput]) -> CompletionOutput:
    token_ids: list[int] = []
    logprobs: list[Logprobs] = []
    for piece in pieces:
        token_ids += piece.token_ids
        logprobs += piece.logprobs or ()
    last = pieces[-1]
    text = "".join(piece.text for piece in pieces)
    return replace(last, text=text, token_ids=token_ids, logprobs=None if last.logprobs is None else logprobs)
