"""Names the LoRA adapter with which a request is to run."""

import os
from dataclasses import dataclass

from engine.config.errors import EngineError, check_integer


@dataclass(frozen=True)
class LoRARequest:
    """Requests with equal values share one loaded adapter. To have changed files read again, give a new id."""

    lora_name: str
    lora_int_id: int
    lora_path: str  # a folder in PEFT's format, or a name on the Hugging Face hub

    def __post_init__(self) -> None:
        check_integer("lora_int_id", self.lora_int_id, 1, 2**63 - 1)
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        for name, value in ("lora_name", self.lora_name), ("lora_path", self.lora_path):
            if not isinstance(value, str) or not value:
                raise EngineError(f"{name} is {value!r:.80}; expected a string that is not empty")
