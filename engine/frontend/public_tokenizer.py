"""The tokeniser that `LLM.get_tokenizer` returns. It has the most used methods of a tokeniser of transformers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from engine.config import EngineError
from engine.frontend.chat_processor import ChatProcessor, Conversation
from engine.frontend.chat_template import Message
from engine.frontend.detokenizer import decode
from engine.frontend.messages import read_functions, read_messages

# transformers acts on these arguments of `apply_chat_template`. Here they would only become variables of the template.
_UNSUPPORTED_ARGUMENTS = (
    *("chat_template", "max_length", "padding", "truncation"),
    *("return_assistant_tokens_mask", "return_dict", "return_tensors"),
)


class PublicTokenizer:
    def __init__(self, chat_processor: ChatProcessor) -> None:
        self._chat_processor = chat_processor
        self._input_processor = chat_processor.input_processor
        self._tokenizer = self._input_processor.require_tokenizer("get_tokenizer")
        template = self._input_processor.chat_template
        self.chat_template: str | None = template.source(tools=False) or None
        self.bos_token: str | None = template.settings.get("bos_token")
        self.eos_token: str | None = template.settings.get("eos_token")
        self.pad_token: str | None = template.settings.get("pad_token")
        self.bos_token_id = self._tokenizer.token_id(self.bos_token or "")
        self.eos_token_id = self._tokenizer.token_id(self.eos_token or "")
        self.pad_token_id = self._tokenizer.token_id(self.pad_token or "")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        tokens = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        checked = self._input_processor.check_token_ids("token_ids", tokens)
        return decode(self._tokenizer, checked, skip_special_tokens=skip_special_tokens)

    def batch_decode(self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        """Returns the id of a token, or of each in a list. A token that is not in the vocabulary gives None."""
        if isinstance(tokens, str):
            return self._tokenizer.token_id(tokens)
        return [self._tokenizer.token_id(token) for token in tokens]

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> Any:
        """Returns a conversation's prompt as token ids or as text, or a list of those for a list of conversations."""
        unsupported = [name for name in _UNSUPPORTED_ARGUMENTS if variables.get(name)]
        if unsupported:
            raise EngineError(
                f"this tokeniser's apply_chat_template does not take {' or '.join(unsupported)}; "
                "use transformers' AutoTokenizer for that"
            )
        variables = {name: value for name, value in variables.items() if name not in _UNSUPPORTED_ARGUMENTS}

        def apply(messages: Any) -> str | list[int]:
            prompt = self._chat_processor.render(
                Conversation(
                    messages=read_messages(messages),
                    tools=read_functions(tools or ()),
                    chat_template_kwargs=variables,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                )
            )
            if tokenize:
                return self._input_processor.control_tokens.encode(prompt, add_special_tokens=False)
            return prompt.text

        if is_list_of_conversations(conversation):
            return [apply(messages) for messages in conversation]
        return apply(conversation)


def is_list_of_conversations(messages: object) -> bool:
    return isinstance(messages, list | tuple) and len(messages) > 0 and isinstance(messages[0], list | tuple)
