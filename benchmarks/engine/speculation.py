"""Compares one sequence's decode speed with each method of speculative decoding, and without."""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from harness import MODELS, ROUNDS_HELP, exit_with_verdict, print_header, print_row

from engine import LLM, SamplingParams
from engine.speculative.speculator import SpecDecodingStats

GREEDY = SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)
HIGH_TEMPERATURE = replace(GREEDY, temperature=3, seed=0)  # the output is so random that almost every draft fails
# The text of this file is part of a prompt, so editing it changes the workload.
FILE_TO_REWRITE = Path(__file__).with_name("random_model.py").read_text()
CHAT = "Explain to a child why the sky is blue, and why sunsets are red."
CODE = "Write a Python function that merges two sorted lists into one, with a docstring and an example."
REWRITE = (
    "Rewrite this file with the variable `shapes` renamed to `sizes`. Change nothing else.\n\n"
    f"```python\n{FILE_TO_REWRITE}```"
)
# Each case has a name, a prompt, sampling parameters, and the goal for the ratio of the two speeds.
CASES = {
    "draft_model": [
        ("chat", CHAT, GREEDY, 1.4),
        ("code", CODE, GREEDY, 1.4),
        ("drafts fail", CHAT, HIGH_TEMPERATURE, 0.95),
    ],
    "ngram": [("rewrite a file", REWRITE, GREEDY, 2), ("few matches", CHAT, GREEDY, 0.95)],
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS[2])
    parser.add_argument("--draft", default=MODELS[0])
    parser.add_argument("--methods", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2, help=ROUNDS_HELP)
    arguments = parser.parse_args()
    options = {"backend": "cpu", "quantization": "wint8", "threads": arguments.threads}
    goals_met = True
    print_header("Method", "Prompt", "Tokens/s", "Without", "Ratio", "Goal", "Drafts accepted")
    with LLM(arguments.model, **options) as baseline:
        for method in arguments.methods:
            config = {"method": method}
            if method == "draft_model":
                config["model"] = arguments.draft
            with LLM(arguments.model, speculative_config=config, **options) as speculative:
                for name, prompt, params, goal in CASES[method]:
                    speed, baseline_speed, stats = compare(speculative, baseline, prompt, params, arguments.rounds)
                    ratio = speed / baseline_speed
                    goals_met &= ratio >= goal
                    acceptance = f"{stats.accepted} of {stats.drafted}"
                    print_row(method, name, f"{speed:.1f}", f"{baseline_speed:.1f}", f"{ratio:.2f}", goal, acceptance)
    exit_with_verdict(goals_met)


def compare(
    speculative: LLM, baseline: LLM, prompt: str, params: SamplingParams, rounds: int
) -> tuple[float, float, SpecDecodingStats]:
    """Returns the best tokens per second of each engine, and the draft statistics of all rounds together."""
    speculator = speculative._engine.speculator
    assert speculator
    speculator.stats = SpecDecodingStats()
    best_speed = best_baseline_speed = 0.0
    for _ in range(rounds):
        speed, tokens = time_decode(speculative, prompt, params)
        baseline_speed, baseline_tokens = time_decode(baseline, prompt, params)
        assert tokens == baseline_tokens, "speculative decoding changed the tokens"
        best_speed = max(best_speed, speed)
        best_baseline_speed = max(best_baseline_speed, baseline_speed)
    return best_speed, best_baseline_speed, speculator.stats


def time_decode(llm: LLM, prompt: str, params: SamplingParams) -> tuple[float, list[int]]:
    """Returns the tokens per second after the first token, and the generated tokens."""
    (output,) = llm.chat([{"role": "user", "content": prompt}], params)
    tokens = output.outputs[0].token_ids
    seconds = output.metrics.finished_time - output.metrics.first_token_time
    return (len(tokens) - 1) / seconds, tokens


if __name__ == "__main__":
    main()
