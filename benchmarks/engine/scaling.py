"""Checks that the engine is still faster than llama.cpp at 4,096 tokens of context, and with 64 sequences."""

import sys

from harness import GGUF_TYPES, ROUNDS_HELP, create_parser, print_header, print_row, quantization, short_name
from peers import LlamaCpp

from engine import LLM
from engine.cli.bench import Workload, measure

LONG_CONTEXT = Workload(sequences=1, prompt=4032, decode=64)
LARGE_BATCH = Workload(sequences=64, prompt=64, decode=16)
WORKLOADS = {
    "prefill of 4,032": Workload(1, LONG_CONTEXT.prompt, 0),
    "decode up to 4,096": LONG_CONTEXT,
    "batch of 64": LARGE_BATCH,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2, help=ROUNDS_HELP)
    arguments = parser.parse_args()
    options = {
        "threads": arguments.threads,
        "max_num_seqs": LARGE_BATCH.sequences,
        "max_num_batched_tokens": LARGE_BATCH.sequences * LARGE_BATCH.prompt,
        "enable_prefix_caching": False,
    }
    always_faster = True
    print_header("Model", "Weights", "Workload", "Tokens/s", "llama.cpp", "Ratio")
    for model in arguments.models:
        for weights in arguments.weights:
            peer = LlamaCpp.from_arguments(arguments, model, weights)
            # Each round is a list of speeds in the order of WORKLOADS.
            our_rounds = []
            peer_rounds = []
            with LLM(model, backend="cpu", quantization=quantization(weights), **options) as llm:
                for _ in range(arguments.rounds):
                    long_context = peer.batched_speeds(LONG_CONTEXT)
                    large_batch = peer.batched_speeds(LARGE_BATCH)
                    peer_rounds.append([long_context.prefill, long_context.decode, large_batch.decode])
                    our_rounds.append([measure(llm, workload).tokens_per_s for workload in WORKLOADS.values()])
            for index, name in enumerate(WORKLOADS):
                our_speed = max(speeds[index] for speeds in our_rounds)
                peer_speed = max(speeds[index] for speeds in peer_rounds)
                always_faster &= our_speed > peer_speed
                labels = [short_name(model), f"{weights} / {GGUF_TYPES[weights]}", name]
                print_row(*labels, f"{our_speed:.0f}", f"{peer_speed:.0f}", f"{our_speed / peer_speed:.2f}")
    sys.exit(0 if always_faster else "The peer leads somewhere.")


if __name__ == "__main__":
    main()
