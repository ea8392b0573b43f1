"""A GGUF file in the place of a checkpoint's folder. The folder's JSON files are derived from the file's metadata."""

import json
import os
import re

from engine.config import EngineError, JsonConfig
from engine.program.weights import INTEGER, StoredFormat
from engine.weights.checkpoint import Checkpoint
from engine.weights.gguf.architectures import architecture_named
from engine.weights.gguf.blocks import BLOCK_TYPES
from engine.weights.gguf.metadata import read_metadata
from engine.weights.gguf.model_config import model_config
from engine.weights.gguf.tensors import GgufTensor, read_tensors
from engine.weights.gguf.weights import check_norms, hugging_face_weights
from engine.weights.stored import WeightFiles

_FIRST_PART = re.compile(r"(?P<stem>.*)-00001-of-(?P<count>\d{5})\.gguf")
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufCheckpoint(Checkpoint):
    """`model` is the path of a file, or org/repository/file.gguf for a file on the Hugging Face hub."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        if os.path.isfile(os.path.expanduser(model)):  # noqa: PTH111, PTH113 - pathlib raises for an odd name
            location, file_name = os.path.split(model)
        elif hub_file := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", model):
            location, file_name = hub_file.groups()
        else:
            raise EngineError(f"{model!r} is neither a file nor a name on the hub like org/repository/file.gguf")
        super().__init__(location or ".", revision, first_file=file_name)
        path = self.require(file_name)
        self._metadata = read_metadata(path, model)
        self._tensors = read_tensors(path, self._metadata) | self._tensors_of_other_parts(file_name)
        self.name = model
        if self._metadata.values.get("general.type") == "adapter":
            raise EngineError(f"{model} is an adapter, and not a model; the engine reads adapters in PEFT's format")
        architecture_name = self._metadata.section("general.").text("architecture")
        self._settings = self._metadata.section(f"{architecture_name}.")
        has_experts = self._settings.integer("expert_count", 0, minimum=0) > 0
        self._architecture = architecture_named(architecture_name, has_experts=has_experts)

    def text(self, name: str) -> str | None:
        if name == "tokenizer.json":
            return self._metadata.vocabulary.definition_text
        values = self.config(name).values
        return json.dumps(values) if values else None

    def json(self, name: str) -> object:
        return self.config(name).values or None

    def config(self, name: str, *, required: bool = False) -> JsonConfig:
        match name:
            case "config.json":
                values = model_config(self._settings, self._tensors, self._architecture)
            case "generation_config.json":
                values = self._generation_config()
            case "tokenizer.json":
                values = self._metadata.vocabulary.definition()
            case "tokenizer_config.json":
                values = {**self._metadata.vocabulary.special_tokens(), "chat_template": self._chat_templates()}
            case _:
                values = {}
        return JsonConfig(values, self.name)

    @property
    def narrowest_format(self) -> StoredFormat:
        formats = [BLOCK_TYPES[tensor.type].integers for tensor in self._tensors.values() if tensor.type in BLOCK_TYPES]
        if not formats:
            return StoredFormat("bfloat16")
        return StoredFormat(INTEGER, integers=min(formats, key=lambda integers: integers.bits))

    def weight_files(self) -> WeightFiles:
        check_norms(self._tensors)
        arrays = {name: tensor.data for name, tensor in self._tensors.items()}
        weights = hugging_face_weights(self._tensors, self._architecture, self.config("config.json"))
        return WeightFiles(arrays, weights, all_must_be_used=True)

    def _generation_config(self) -> dict[str, object]:
        sampling = self._metadata.section("general.sampling.")
        values = {name: sampling.values[key] for key, name in _SAMPLING_KEYS.items() if key in sampling}
        return {
            **values,
            "do_sample": "temperature" in values,
            "eos_token_id": self._metadata.vocabulary.end_token_ids(),
        }

    def _chat_templates(self) -> list[dict[str, object]]:
        named = {"default": self._metadata.values.get("tokenizer.chat_template")}
        named |= self._metadata.section("tokenizer.chat_template.").values
        return [{"name": name, "template": template} for name, template in named.items() if template]

    def _tensors_of_other_parts(self, file_name: str) -> dict[str, GgufTensor]:
        """A large model is split over several files, of which the first has the metadata."""
        if self._metadata.section("split.").integer("count", 1, minimum=0) <= 1:
            return {}
        first_part = _FIRST_PART.fullmatch(file_name)
        if not first_part:
            raise EngineError(
                f"{file_name} is a part of a split model; name the part that ends in -00001-of-NNNNN.gguf"
            )
        tensors: dict[str, GgufTensor] = {}
        for part in range(2, int(first_part["count"]) + 1):
            path = self.require(f"{first_part['stem']}-{part:05}-of-{first_part['count']}.gguf")
            tensors |= read_tensors(path, read_metadata(path, self._metadata.model_name))
        return tensors
