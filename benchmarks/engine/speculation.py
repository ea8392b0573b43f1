"""One sequence's decode with each method of drafting, beside the same model's without."""

import sys
from argparse import ArgumentParser
from dataclasses import astuple, replace
from pathlib import Path

from harness import MODELS, print_header, print_row

from engine import LLM, SamplingParams
from engine.speculative.speculator import SpecDecodingStats

GREEDY = SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)
WILD = replace(GREEDY, temperature=3, seed=0)  # no draft can follow it
FILE = Path(__file__).with_name("random_model.py").read_text()
CHAT = "Explain to a child why the sky is blue, and why sunsets are red."
CODE = "Write a Python function that merges two sorted lists into one, with a docstring and an example."
REWRITE = (
    f"Rewrite this file with the variable `shapes` renamed to `sizes`. Change nothing else.\n\n```python\n{FILE}```"
)
# For each method: a name, the prompt, how to sample, and the goal.
CASES = {
    "draft_model": [("chat", CHAT, GREEDY, 1.4), ("code", CODE, GREEDY, 1.4), ("drafts fail", CHAT, WILD, 0.95)],
    "ngram": [("rewrite a file", REWRITE, GREEDY, 2), ("few matches", CHAT, GREEDY, 0.95)],
}


def main() -> None:
    options = ArgumentParser(description=__doc__)
    options.add_argument("--model", default=MODELS[2])
    options.add_argument("--draft", default=MODELS[0])
    options.add_argument("--methods", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--threads", type=int, default=2)
    options.add_argument("--rounds", type=int, default=2, help="the sides alternate, and each one's best counts")
    arguments, met = options.parse_args(), True
    common = {"backend": "cpu", "quantization": "wint8", "threads": arguments.threads}
    print_header("Method", "Prompt", "Tokens/s", "Without", "Ratio", "Goal", "Drafts accepted")
    with LLM(arguments.model, **common) as plain:
        for method in arguments.methods:
            config = {"method": method} | ({"model": arguments.draft} if method == "draft_model" else {})
            with LLM(arguments.model, speculative_config=config, **common) as drafting:
                speculator = drafting._engine.speculator
                assert speculator
                for name, prompt, params, goal in CASES[method]:
                    speculator.stats = SpecDecodingStats()
                    runs = [[decode(llm, prompt, params) for llm in (drafting, plain)] for _ in range(arguments.rounds)]
                    (fast, found), (slow, expected) = map(max, zip(*runs, strict=True))
                    assert found == expected, "drafting changed the tokens"
                    _, drafted, accepted = astuple(speculator.stats)
                    met &= fast / slow >= goal
                    print_row(
                        method,
                        name,
                        f"{fast:.1f}",
                        f"{slow:.1f}",
                        f"{fast / slow:.2f}",
                        goal,
                        f"{accepted} of {drafted}",
                    )
    sys.exit(0 if met else "Some goals are missed.")


def decode(llm: LLM, prompt: str, params: SamplingParams) -> tuple[float, list[int]]:
    (output,) = llm.chat([{"role": "user", "content": prompt}], params)
    tokens, times = output.outputs[0].token_ids, output.metrics
    return (len(tokens) - 1) / (times.finished_time - times.first_token_time), tokens


if __name__ == "__main__":
    main()
