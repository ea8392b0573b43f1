"""Runs the same GGUF files in this engine and in llama.cpp, and compares each one's KL divergence from the original."""

import tempfile
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
from accuracy import add_text_arguments, kl_and_agreement, read_figure, save_base_logits, scored_logprobs
from harness import MODELS, command_output, exit_with_verdict, print_header, print_row, short_name
from peers import LlamaCpp

from engine import LLM

TYPES = ("Q8_0", "Q4_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")
MAX_KL_RATIO = 1.1


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="a folder with llama.cpp's bin/ and NAME-F16.gguf")
    parser.add_argument("--models", nargs="+", default=MODELS[:1])
    parser.add_argument("--types", nargs="+", default=TYPES, help="as llama-quantize names them")
    parser.add_argument("--threads", type=int, default=2)
    add_text_arguments(parser)
    arguments = parser.parse_args()
    print_header("Model", "Type", "File MB", "Loaded MB", "Mean KL", "llama.cpp's", "Ratio")
    ratios = [ratio for model in arguments.models for ratio in compare(arguments, model)]
    exit_with_verdict(max(ratios) <= MAX_KL_RATIO)


def compare(arguments: Namespace, model: str) -> list[float]:
    """Returns, for each type, this engine's KL divergence as a multiple of llama.cpp's."""
    original = LlamaCpp.from_arguments(arguments, model, "bf16")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        flags, chunks = save_base_logits(arguments, original, Path(folder, "logits"))
        with LLM(model, dtype="float32", threads=arguments.threads) as llm:
            references = [scored_logprobs(llm, chunk) for chunk in chunks]

        for gguf_type in arguments.types:
            file = original.gguf.with_name(original.gguf.name.replace("F16", gguf_type))
            if not file.exists():
                command_output(arguments.peer / "bin/llama-quantize", original.gguf, file, gguf_type)
            report = command_output(
                *replace(original, gguf=file).command("llama-perplexity", *flags, "--kl-divergence")
            )
            peer_kl = read_figure(report, r"Mean\s+KLD")
            with LLM(file, threads=arguments.threads) as llm:
                sizes = file.stat().st_size, llm._engine.weight_bytes
                pairs = zip(references, chunks, strict=True)
                kl = float(np.mean([kl_and_agreement(exact, scored_logprobs(llm, chunk))[0] for exact, chunk in pairs]))
            ratios.append(kl / peer_kl)
            megabytes = (f"{size / 1e6:.0f}" for size in sizes)
            print_row(short_name(model), gguf_type, *megabytes, f"{kl:.4f}", f"{peer_kl:.4f}", f"{ratios[-1]:.2f}")
    return ratios


if __name__ == "__main__":
    main()
