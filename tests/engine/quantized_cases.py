"""Checkpoints whose projections are random codes and scales in each quantiser's layout. The oracle reads this too.

Nothing here says what the codes stand for. The oracle asks each format's own library.
"""

import zlib

import ml_dtypes
import numpy as np

from tests.regression.checkpoints import Case

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_hidden_layers": 2}


class QuantizedCase(Case):
    def float_tensors(self):
        return Case(self.family, self.settings | {"quantization_config": None}).tensors()

    def modules(self):
        """Returns the stored tensors of each quantised module, by their last names."""
        modules = {}
        for name, shape in self.shapes().items():
            if name.endswith("_proj.weight"):
                random = np.random.RandomState(zlib.crc32(name.encode()))
                modules[name.removesuffix(".weight")] = self.quantize(
                    random, *shape, self.config["quantization_config"]
                )
        return modules

    def tensors(self):
        tensors = self.float_tensors()
        for module, stored in self.modules().items():
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{name}": values for name, values in stored.items()}
        return tensors

    def write(self, folder, tensors=None):
        return super().write(folder, tensors or self.tensors())


class AwqCase(QuantizedCase):
    def quantize(self, random, rows, columns, settings):
        groups = columns // settings["group_size"]
        return {
            "qweight": _words(random, columns, rows // 8),
            "qzeros": _middling_words(random, 4, groups, rows // 8),
            "scales": _scales(random, 4, columns, groups, rows).astype("float16"),
        }


class GptqCase(QuantizedCase):
    def quantize(self, random, rows, columns, settings):
        bits, group_size = settings["bits"], columns if settings["group_size"] < 0 else settings["group_size"]
        group_indices = np.arange(columns, dtype=np.int32) // group_size
        return {
            "qweight": _words(random, columns * bits // 32, rows),
            "qzeros": _middling_words(random, bits, columns // group_size, rows * bits // 32),
            "scales": _scales(random, bits, columns, columns // group_size, rows).astype("float16"),
            # Projections with the same input are given the same order, as GPTQ does.
            "g_idx": np.random.RandomState(columns).permutation(group_indices)
            if settings["desc_act"]
            else group_indices,
            "bias": np.zeros(rows, np.float16),
        }


class CompressedCase(QuantizedCase):
    def quantize(self, random, rows, columns, settings):
        weights = settings["config_groups"]["group_0"]["weights"]
        bits = weights["num_bits"]
        scales_shape = {
            "tensor": (1,),
            "channel": (rows, 1),
            "group": (rows, columns // weights.get("group_size", 1)),
            "block": (rows // 32, columns // 64),
        }[weights["strategy"]]
        stored = {"weight_scale": _scales(random, bits, columns, *scales_shape).astype(ml_dtypes.bfloat16)}
        if weights["type"] == "float":
            codes = (70 * random.standard_normal((rows, columns))).astype(ml_dtypes.float8_e4m3fn)
            return stored | {"weight": codes, "input_scale": np.ones(1, np.float32)}
        if settings["format"] == "int-quantized":
            if not weights["symmetric"]:
                stored["weight_zero_point"] = random.randint(-20, 20, scales_shape).astype(np.int8)
            return stored | {"weight": random.randint(-128, 128, (rows, columns)).astype(np.int8)}
        if not weights["symmetric"]:
            stored["weight_zero_point"] = _middling_words(random, bits, rows * bits // 32, scales_shape[1])
        packed = _words(random, rows, columns * bits // 32)
        return stored | {"weight_packed": packed, "weight_shape": np.array([rows, columns])}


def _words(random, *shape):
    return random.randint(256, size=(*shape, 4)).astype(np.uint8).view(np.int32)[..., 0].copy()


def _middling_words(random, bits, *shape):
    """Returns words of zero points that lie near the middle of the codes' range."""
    values = random.randint(2 ** (bits - 1) - 2, 2 ** (bits - 1) + 2, (*shape, 32 // bits))
    return (values << np.arange(0, 32, bits)).sum(axis=-1).astype(np.uint32).view(np.int32)


def _scales(random, bits, columns, *shape):
    return random.uniform(2, 6, shape) / (2**bits * columns**0.5)


def _gptq(bits, group_size, desc_act):
    method = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    return GptqCase(settings=SIZES | {"quantization_config": method})


def _compressed(checkpoint_format, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True} | weights}
    method = {"quant_method": "compressed-tensors", "format": checkpoint_format, "config_groups": {"group_0": group}}
    return CompressedCase(settings=SIZES | {"quantization_config": method | {"ignore": ["lm_head"]}})


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}

INTEGER_CASES = {
    "awq": AwqCase(settings=SIZES | {"quantization_config": _AWQ}),
    "gptq": _gptq(4, 64, desc_act=False),
    "gptq-reordered": _gptq(4, 32, desc_act=True),
    "gptq-8-bit-rows": _gptq(8, -1, desc_act=False),
    "compressed-w4": _compressed("pack-quantized", num_bits=4, strategy="group", group_size=128),
    "compressed-w4-asymmetric": _compressed(
        "pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False
    ),
    "compressed-w8-packed": _compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
    "compressed-w8": _compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "compressed-w8-one-scale": _compressed("int-quantized", num_bits=8, strategy="tensor"),
}
QUANTIZED_CASES = INTEGER_CASES | {
    "compressed-fp8": _compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "compressed-fp8-rows": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "compressed-fp8-blocks": _compressed(
        "float-quantized", num_bits=8, type="float", strategy="block", block_structure=[32, 64]
    ),
}
