"""A random mixture of experts of a billion parameters, a fifth of them active: decode beside the memory's limit."""

import sys
import tempfile
from pathlib import Path

import random_model
from harness import parser, print_header, print_row, quantization
from limits import gauge

from engine import LLM
from engine.cli.bench import WORKLOADS, measure
from tests.regression.checkpoints import Case

GOAL = 0.7
SIZES = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 16, "max_position_embeddings": 4096}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 640, "norm_topk_prob": True}
MODEL = Case("qwen3_moe", SIZES | HEADS | EXPERTS, sparse=tuple(range(16)))


def main() -> None:
    arguments, met = parser(__doc__, peer=False).parse_args(), True
    with tempfile.TemporaryDirectory() as folder, gauge(arguments.threads) as read_limits:
        print(f"{random_model.write(MODEL, Path(folder)) / 1e9:.2f} billion parameters.\n")
        print_header(
            "Weights", "Prefill, tokens/s", "GOP/s", "Decode, tokens/s", "GB/s", "Sustained limit", "Peak limit", "Goal"
        )
        for weights in arguments.weights:
            options = {"threads": arguments.threads, "skip_tokenizer_init": True, "enable_prefix_caching": False}
            with LLM(folder, backend="cpu", quantization=quantization(weights), **options) as llm:
                prefill, before = measure(llm, WORKLOADS["prefill"], 2), measure(llm, WORKLOADS["decode"], 4)
                limit, peak, *_ = read_limits()
                decode = max(before, measure(llm, WORKLOADS["decode"], 4), key=lambda speed: speed.gb_per_s)
            met &= decode.gb_per_s >= GOAL * limit
            speeds = f"{prefill.tokens_per_s:.0f}", f"{prefill.gop_per_s:.0f}", f"{decode.tokens_per_s:.0f}"
            shares = (f"{own} ({decode.gb_per_s / own:.0%})" for own in (limit, peak))
            print_row(weights, *speeds, f"{decode.gb_per_s:.1f}", *shares, f"{GOAL:.0%}")
    sys.exit(0 if met else "Some goals are missed.")


if __name__ == "__main__":
    main()
