"""Compares an MoE model's decode speed with the memory bandwidth. It has 1B random parameters, a fifth active."""

import tempfile
from pathlib import Path

import random_model
from harness import create_parser, exit_with_verdict, print_header, print_row, quantization
from limits import limits_probe

from engine import LLM
from engine.cli.bench import WORKLOADS, measure
from tests.regression.checkpoints import Case

GOAL = 0.7  # the fraction of the sustained memory bandwidth that decode should reach
SIZES = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 16, "max_position_embeddings": 4096}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 640, "norm_topk_prob": True}
MODEL = Case("qwen3_moe", SIZES | HEADS | EXPERTS, sparse=tuple(range(16)))


def main() -> None:
    arguments = create_parser(__doc__, peer=False).parse_args()
    options = {"threads": arguments.threads, "skip_tokenizer_init": True, "enable_prefix_caching": False}
    goals_met = True
    with tempfile.TemporaryDirectory() as folder, limits_probe(arguments.threads) as measure_limits:
        num_parameters = random_model.write(MODEL, Path(folder))
        print(f"{num_parameters / 1e9:.2f} billion parameters.\n")
        print_header(
            "Weights", "Prefill, tokens/s", "GOP/s", "Decode, tokens/s", "GB/s", "Sustained limit", "Peak limit", "Goal"
        )
        for weights in arguments.weights:
            with LLM(folder, backend="cpu", quantization=quantization(weights), **options) as llm:
                prefill = measure(llm, WORKLOADS["prefill"], rounds=2)
                # Decode is measured on both sides of the limits, since a shared host's speed drifts.
                decode_before = measure(llm, WORKLOADS["decode"], rounds=4)
                limits = measure_limits()
                decode_after = measure(llm, WORKLOADS["decode"], rounds=4)
            decode = max(decode_before, decode_after, key=lambda speed: speed.gb_per_s)
            goals_met &= decode.gb_per_s >= GOAL * limits.gb_per_s
            print_row(
                weights,
                f"{prefill.tokens_per_s:.0f}",
                f"{prefill.gop_per_s:.0f}",
                f"{decode.tokens_per_s:.0f}",
                f"{decode.gb_per_s:.1f}",
                f"{limits.gb_per_s} ({decode.gb_per_s / limits.gb_per_s:.0%})",
                f"{limits.peak_gb_per_s} ({decode.gb_per_s / limits.peak_gb_per_s:.0%})",
                f"{GOAL:.0%}",
            )
    exit_with_verdict(goals_met)


if __name__ == "__main__":
    main()
