"""The ways in which models write tool calls."""

import json
from dataclasses import dataclass

from engine.frontend.markers import RESPONSE, TOOL_CALL, Tags


@dataclass(frozen=True)
class ToolCallFormat:
    tags: Tags | None  # around each call; without them, calls are bare JSON and open the reply
    arguments_key: str
    separator: str
    wrapper: Tags | None = None  # around an answer in words

    def head(self, name: str) -> str:
        """A call's JSON, up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def spell(self, name: str, arguments: str) -> str:
        call = f"{self.head(name)}{arguments}}}"
        return f"{self.tags.open}\n{call}\n{self.tags.close}" if self.tags else call


HERMES = ToolCallFormat(TOOL_CALL, "arguments", "\n")
LLAMA3_JSON = ToolCallFormat(None, "parameters", "; ")
ERNIE = ToolCallFormat(TOOL_CALL, "arguments", "\n\n", RESPONSE)

TOOL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA3_JSON, "ernie": ERNIE}


def detect_tool_format(template: str) -> ToolCallFormat | None:
    """What a chat template that writes tool calls itself expects of its model."""
    text = template.replace("\\", "")
    if "<tool_calls>" in text or "<function=" in text:  # other forms, which borrow some of the words below
        return None
    if TOOL_CALL.open in text and '"arguments' in text:
        return ERNIE if RESPONSE.open in text else HERMES
    return LLAMA3_JSON if "ipython" in text else None
