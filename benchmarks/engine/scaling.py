"""Whether the lead over llama.cpp holds at 4,096 tokens of context, and with 64 sequences."""

import sys

from harness import GGUF_TYPES, parser, print_header, print_row, quantization, short_name
from peers import Llama

from engine import LLM
from engine.cli.bench import Workload, measure

LONG, MANY = Workload(1, 4032, 64), Workload(64, 64, 16)
LOADS = {"prefill of 4,032": Workload(1, LONG.prompt, 0), "decode up to 4,096": LONG, "batch of 64": MANY}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=2, help="the sides alternate, and each one's best counts")
    arguments, met = options.parse_args(), True
    settings = {"threads": arguments.threads, "max_num_seqs": MANY.sequences, "enable_prefix_caching": False}
    settings["max_num_batched_tokens"] = MANY.sequences * MANY.prompt
    print_header("Model", "Weights", "Workload", "Tokens/s", "llama.cpp", "Ratio")
    for model in arguments.models:
        for weights in arguments.weights:
            peer, ours, theirs = Llama.of(arguments, model, weights), [], []
            with LLM(model, backend="cpu", quantization=quantization(weights), **settings) as llm:
                for _ in range(arguments.rounds):
                    theirs.append([*peer.batched(LONG), peer.batched(MANY).decode])
                    ours.append([measure(llm, load).tokens_per_s for load in LOADS.values()])
            for column, name in enumerate(LOADS):
                own, other = (max(speeds[column] for speeds in side) for side in (ours, theirs))
                met &= own > other
                label = short_name(model), f"{weights} / {GGUF_TYPES[weights]}", name
                print_row(*label, f"{own:.0f}", f"{other:.0f}", f"{own / other:.2f}")
    sys.exit(0 if met else "The peer leads somewhere.")


if __name__ == "__main__":
    main()
