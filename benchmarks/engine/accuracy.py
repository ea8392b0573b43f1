"""Size and KL divergence of the quantised weights, beside llama.cpp's on the same tokens."""

import re
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
from harness import GGUF_TYPES, output, parser, print_header, print_row, quantization, short_name
from numpy.typing import NDArray
from peers import Llama

from engine import LLM, SamplingParams

CONTEXT = 512  # as llama-perplexity does, only the second half of each is scored
MOST_KL = {"wint8": 1, "wint4": 2 / 3}  # of the peer's


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    options.add_argument("--chunks", type=int, default=8)
    arguments = options.parse_args()
    print_header("Model", "Weights", "MB", "Peer's MB", "Mean KL", "Peer's", "Same top token", "Peer's")
    results = [met for model in arguments.models for met in compare(arguments, model)]
    sys.exit(0 if all(results) else "Some weights are larger than the peer's, or not accurate enough.")


def compare(arguments: Namespace, model: str) -> list[bool]:
    """Each side is measured against its own unquantised run."""
    results = []
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        flags = "-f", arguments.text, "-c", CONTEXT, "--chunks", arguments.chunks, "--kl-divergence-base", saved
        output(*Llama.of(arguments, model, "bf16").command("llama-perplexity", *flags))
        chunks = np.fromfile(saved, np.int32, arguments.chunks * CONTEXT, offset=20).reshape(-1, CONTEXT).tolist()
        with LLM(model, dtype="float32", threads=arguments.threads) as llm:
            exact = [logprobs(llm, chunk) for chunk in chunks]
        for weights in filter(quantization, arguments.weights):
            peer = Llama.of(arguments, model, weights)
            report = output(*peer.command("llama-perplexity", *flags, "--kl-divergence"))
            their_kl, their_same = (figure(report, label) for label in (r"Mean\s+KLD", "Same top p"))
            with LLM(model, quantization=weights, threads=arguments.threads) as llm:
                size, their_size = llm._engine.weight_bytes, peer.gguf.stat().st_size
                kl, same = np.mean([distance(p, logprobs(llm, c)) for p, c in zip(exact, chunks, strict=True)], axis=0)
            sizes = f"{size / 1e6:.1f}", f"{their_size / 1e6:.1f}"
            errors = f"{kl:.4f}", f"{their_kl:.4f}", f"{100 * same:.1f} %", f"{their_same:.1f} %"
            print_row(short_name(model), f"{weights} / {GGUF_TYPES[weights]}", *sizes, *errors)
            results.append(size <= their_size and kl <= MOST_KL[weights] * their_kl)
    return results


def logprobs(llm: LLM, tokens: list[int]) -> NDArray[np.float32]:
    (output,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=-1))
    assert output.prompt_logprobs
    return np.stack([np.asarray(row) for row in output.prompt_logprobs[CONTEXT // 2 + 1 :]])


def distance(exact: NDArray[np.float32], rough: NDArray[np.float32]) -> tuple[float, float]:
    kl = (np.exp(exact) * (exact - rough)).sum(axis=1, dtype=np.float64).mean()
    return float(kl), float((exact.argmax(axis=1) == rough.argmax(axis=1)).mean())


def figure(report: str, label: str) -> float:
    return float(re.findall(rf"{label}:\s*([\d.]+)", report)[-1])


if __name__ == "__main__":
    main()
