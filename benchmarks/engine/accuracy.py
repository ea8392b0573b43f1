"""Compares the size and the KL divergence of quantised weights with llama.cpp's, on the same tokens."""

import re
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
from harness import GGUF_TYPES, command_output, create_parser, print_header, print_row, quantization, short_name
from numpy.typing import NDArray
from peers import LlamaCpp

from engine import LLM, SamplingParams

MAX_KL_RATIO = {"wint8": 1, "wint4": 2 / 3}  # the goal for our KL divergence, as a fraction of llama.cpp's
LOGITS_FILE_HEADER_BYTES = 20  # in the file that llama-perplexity saves, the token ids follow this header


def main() -> None:
    parser = create_parser(__doc__)
    add_text_arguments(parser)
    parser.add_argument("--enable-int8-attention", action="store_true", help="sets that option in the quantised models")
    arguments = parser.parse_args()
    print_header("Model", "Weights", "MB", "Peer's MB", "Mean KL", "Peer's", "Same top token", "Peer's")
    goals_met = True
    for model in arguments.models:
        goals_met &= compare(arguments, model)
    sys.exit(0 if goals_met else "Some weights are larger than the peer's, or not accurate enough.")


def add_text_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--chunk-tokens", type=int, default=512, help="only the second half of each chunk is scored")


def save_base_logits(arguments: Namespace, peer: LlamaCpp, logits_file: Path) -> tuple[list[object], list[list[int]]]:
    """Has llama-perplexity score the text. Returns the flags that compare with that run, and each chunk's tokens."""
    flags = [
        "-f",
        arguments.text,
        "-c",
        arguments.chunk_tokens,
        "--chunks",
        arguments.chunks,
        "--kl-divergence-base",
        logits_file,
    ]
    command_output(*peer.command("llama-perplexity", *flags))
    num_tokens = arguments.chunks * arguments.chunk_tokens
    token_ids = np.fromfile(logits_file, np.int32, num_tokens, offset=LOGITS_FILE_HEADER_BYTES)
    if len(token_ids) < num_tokens:
        sys.exit(f"{arguments.text} is too short. It must fill all of the chunks, and at least two.")
    return flags, token_ids.reshape(arguments.chunks, -1).tolist()


def compare(arguments: Namespace, model: str) -> bool:
    """Measures each engine against its own unquantised run, and returns whether all goals are met."""
    goals_met = True
    with tempfile.TemporaryDirectory() as folder:
        original = LlamaCpp.from_arguments(arguments, model, "bf16")
        flags, chunks = save_base_logits(arguments, original, Path(folder, "logits"))
        with LLM(model, dtype="float32", threads=arguments.threads) as llm:
            references = [scored_logprobs(llm, chunk) for chunk in chunks]

        for weights in filter(quantization, arguments.weights):
            peer = LlamaCpp.from_arguments(arguments, model, weights)
            report = command_output(*peer.command("llama-perplexity", *flags, "--kl-divergence"))
            peer_kl = read_figure(report, r"Mean\s+KLD")
            peer_agreement_percent = read_figure(report, "Same top p")
            peer_size = peer.gguf.stat().st_size

            options = {"threads": arguments.threads, "enable_int8_attention": arguments.enable_int8_attention}
            with LLM(model, quantization=weights, **options) as llm:
                size = llm._engine.weight_bytes
                per_chunk = []
                for reference, chunk in zip(references, chunks, strict=True):
                    per_chunk.append(kl_and_agreement(reference, scored_logprobs(llm, chunk)))
            kl, agreement = np.mean(per_chunk, axis=0)

            print_row(
                short_name(model),
                f"{weights} / {GGUF_TYPES[weights]}",
                f"{size / 1e6:.1f}",
                f"{peer_size / 1e6:.1f}",
                f"{kl:.4f}",
                f"{peer_kl:.4f}",
                f"{100 * agreement:.1f} %",
                f"{peer_agreement_percent:.1f} %",
            )
            if not (size <= peer_size and kl <= MAX_KL_RATIO[weights] * peer_kl):
                goals_met = False
    return goals_met


def scored_logprobs(llm: LLM, tokens: list[int]) -> NDArray[np.float32]:
    """Returns the logprobs of the whole vocabulary at each position in the second half of a chunk."""
    (output,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=-1))
    assert output.prompt_logprobs
    return np.stack([np.asarray(row) for row in output.prompt_logprobs[len(tokens) // 2 + 1 :]])


def kl_and_agreement(reference: NDArray[np.float32], quantized: NDArray[np.float32]) -> tuple[float, float]:
    """Returns the mean KL divergence, and the fraction of positions at which the likeliest token is the same."""
    kl = (np.exp(reference) * (reference - quantized)).sum(axis=1, dtype=np.float64).mean()
    agreement = (reference.argmax(axis=1) == quantized.argmax(axis=1)).mean()
    return float(kl), float(agreement)


def read_figure(report: str, label_pattern: str) -> float:
    """Returns the last number with this label in llama-perplexity's report."""
    return float(re.findall(rf"{label_pattern}:\s*([\d.]+)", report)[-1])


if __name__ == "__main__":
    main()
