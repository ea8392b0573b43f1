"""Random LoRA adapters to compare with PEFT. The oracle reads this file too."""

import json
import re
import zlib
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import save_file

from tests.engine.checkpoints import CASES


@dataclass(frozen=True)
class LoraCase:
    base: str  # a name in CASES
    targets: str  # a pattern for the names of the adapted modules
    settings: dict = field(default_factory=dict)

    @property
    def config(self):
        basics = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6, "lora_dropout": 0.1}
        return basics | {"target_modules": self.targets} | self.settings

    def tensors(self, base_shapes=None):
        tensors = {}
        for name, shape in (base_shapes or CASES[self.base].shapes()).items():
            module = name.removesuffix(".weight")
            if self.base == "gpt2":
                module, shape = f"transformer.{module.removeprefix('transformer.')}", shape[::-1]
            if name.endswith(".weight") and re.fullmatch(self.targets, module):
                rank = self.config.get("rank_pattern", {}).get(module.rpartition(".")[2], self.config["r"])
                random = np.random.RandomState(zlib.crc32(f"{module} {self.targets}".encode()))
                for factor, factor_shape in ("A", (rank, shape[1])), ("B", (shape[0], rank)):
                    values = random.standard_normal(factor_shape).astype(np.float32) / 8
                    tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
        return tensors

    def write(self, folder, tensors=None):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        save_file(self.tensors() if tensors is None else tensors, folder / "adapter_model.safetensors")
        return folder


LORA_CASES = {
    "all-linear": LoraCase("llama", r".*_proj"),
    "query-and-value": LoraCase("llama", r".*\.[02]\..*[qv]_proj", {"r": 19, "use_rslora": True}),
    "patterns": LoraCase(
        "llama", r".*(k|up|down)_proj", {"rank_pattern": {"up_proj": 1}, "alpha_pattern": {"k_proj": 20}}
    ),
    "phi3-fused": LoraCase("phi3-window", r".*_proj"),
    "gpt2-transposed": LoraCase("gpt2", r".*\.c_(attn|proj|fc)", {"fan_in_fan_out": True}),
    "moe-attention": LoraCase("qwen3-moe", r".*self_attn\.._proj"),
}
