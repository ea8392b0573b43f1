"""Compares the speed of embedding sentences of mixed length with ONNX Runtime's, on the same float32 model."""

import json
import re
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from harness import ROUNDS_HELP, command_output, exit_with_verdict, print_header, print_row

from engine import LLM

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MAX_SENTENCE_CHARACTERS = 800  # so that no sentence exceeds the model's 256 tokens
GOAL, MIN_COSINE = 1.3, 0.9999


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="an interpreter that has onnxruntime and tokenizers")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--rounds", type=int, default=5, help=ROUNDS_HELP)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    text = " ".join(arguments.text.read_text("utf-8").split())
    sentences = [sentence[:MAX_SENTENCE_CHARACTERS] for sentence in re.split(r"(?<=[.:;]) ", text)]

    our_seconds, peer_rounds = [], []
    with LLM(MODEL, backend="cpu", threads=arguments.threads) as llm, tempfile.TemporaryDirectory() as folder:
        sentences_file = Path(folder, "sentences.json")
        sentences_file.write_text(json.dumps(sentences), "utf-8")
        peer_command = arguments.python, Path(__file__).with_name("onnx_side.py"), ONNX_MODEL, arguments.threads
        llm.embed(sentences)  # a warm-up, which the peer also has
        for _ in range(arguments.rounds):
            start_time = time.perf_counter()
            outputs = llm.embed(sentences)
            our_seconds.append(time.perf_counter() - start_time)
            peer_rounds.append(json.loads(command_output(*peer_command, sentences_file)))

    embeddings = np.array([output.outputs.embedding for output in outputs])
    cosine = float((embeddings * peer_rounds[0]["embeddings"]).sum(axis=1).min())
    lengths = [len(output.prompt_token_ids) for output in outputs]
    print(f"{len(sentences)} sentences of {min(lengths)} to {max(lengths)} tokens; the lowest cosine is {cosine:.6f}.")
    print_header("ONNX Runtime's batches", "Sentences/s", "ONNX Runtime", "Ratio", "Goal")
    ratios = []
    for batching in peer_rounds[0]["seconds"]:
        peer_seconds = min(peer_round["seconds"][batching] for peer_round in peer_rounds)
        ratios.append(peer_seconds / min(our_seconds))
        speeds = (f"{len(sentences) / seconds:.0f}" for seconds in (min(our_seconds), peer_seconds))
        print_row(batching, *speeds, f"{ratios[-1]:.2f}", GOAL if ratios[-1] >= GOAL else f"{GOAL}, missed")
    exit_with_verdict(min(ratios) >= GOAL and cosine >= MIN_COSINE)


if __name__ == "__main__":
    main()
