"""The methods with which a safetensors checkpoint can be quantised. Each has a file, and a line in `_READERS`."""

from collections.abc import Callable

from engine.config import EngineError, JsonConfig
from engine.weights.awq import read_awq_config
from engine.weights.compressed_tensors import read_compressed_tensors_config
from engine.weights.fp8 import read_fp8_config, read_modelopt_config
from engine.weights.gptq import read_gptq_config
from engine.weights.mxfp4 import Mxfp4
from engine.weights.stored import Quantization

_READERS: dict[str, Callable[[JsonConfig], Quantization]] = {
    "awq": read_awq_config,
    "compressed-tensors": read_compressed_tensors_config,
    "fp8": read_fp8_config,
    "gptq": read_gptq_config,
    "modelopt": read_modelopt_config,
    "mxfp4": lambda _: Mxfp4(),
}


def read_quantization_config(config: JsonConfig) -> Quantization | None:
    """Returns how a checkpoint's matrices are quantised, if its config says that they are."""
    if "quantization_config" not in config:
        return None
    section = config.section("quantization_config")
    method = section.text("quant_method", "modelopt" if "quant_algo" in section else None)
    if method not in _READERS:
        raise EngineError(
            f"{section.name('quant_method')} is {method!r}, but the engine reads only {', '.join(_READERS)}; "
            'use such a checkpoint, or the original one with quantization="wint8" or "wint4"'
        )
    return _READERS[method](section)
