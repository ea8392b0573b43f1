"""Has each quantised format's own library turn a module's stored tensors into its weight matrix."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme


def dequantized_tensors(case):
    """Returns the tensors of the unquantised model that a QuantizedCase stands for."""
    settings = case.config["quantization_config"]
    dequantize = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}[settings["quant_method"]]
    tensors = case.float_tensors()
    for module, stored in case.modules().items():
        weight = dequantize({name: _to_torch(values) for name, values in stored.items()}, settings)
        tensors[f"{module}.weight"] = np.ascontiguousarray(weight.float().numpy())
    return tensors


def _to_torch(values):
    """Scales become float32, so that the libraries do not round their products."""
    if values.dtype.name == "float8_e4m3fn":
        return torch.from_numpy(values.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(values if values.dtype.kind == "i" else values.astype(np.float32))


def _import_file(package, path):
    """AutoAWQ and AutoGPTQ are no longer maintained, and their packages do not import beside today's transformers."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    spec = importlib.util.spec_from_file_location(f"{package}_file", folder / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _awq(stored, settings):
    dequantize = _import_file("awq", "utils/packing_utils.py").dequantize_gemm
    return dequantize(stored["qweight"], stored["qzeros"], stored["scales"], 4, settings["group_size"]).T


def _gptq(stored, settings):
    inputs, outputs = len(stored["g_idx"]), stored["qweight"].shape[1]
    layer_class = _import_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear
    layer = layer_class(
        settings["bits"], settings["group_size"], inputs, outputs, bias=True, weight_dtype=torch.float32
    )
    layer.load_state_dict(stored)
    return layer(torch.eye(inputs)).T


def _compressed_tensors(stored, settings):
    scheme = QuantizationScheme(**settings["config_groups"]["group_0"])
    return BaseCompressor.get_value_from_registry(settings["format"]).decompress(stored, scheme)["weight"]
