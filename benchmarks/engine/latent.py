"""Compares a random MLA model's decode speed, after 4,096 tokens, with that of transformers in float32."""

import subprocess
import tempfile
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

import random_model
from harness import exit_with_verdict, print_header, print_row

from engine import LLM
from engine.cli.bench import Workload, measure
from tests.regression.checkpoints import DEEPSEEK

GOAL = 3  # our speed as a multiple of transformers'
WORKLOAD = Workload(sequences=1, prompt=4096, decode=32)
SIZES = {"vocab_size": 8192, "hidden_size": 2048, "intermediate_size": 4096, "max_position_embeddings": 8192}
LAYERS = {"num_hidden_layers": 4, "first_k_dense_replace": 4, "num_attention_heads": 16, "num_key_value_heads": 16}
MLA = {"q_lora_rank": None, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MODEL = replace(DEEPSEEK, sparse=()).but(**SIZES, **LAYERS, **MLA)

# This reports transformers' fastest step, which favours it: the engine's figure is a mean over all steps.
TRANSFORMERS_SCRIPT = """import sys, time, torch, transformers
folder, threads, context = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(threads)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokens, seconds = torch.randint(model.config.vocab_size, (1, context)), []
with torch.inference_mode():
    out = model(tokens, logits_to_keep=1)
    for _ in range(8):
        began = time.perf_counter()
        out = model(out.logits.argmax(-1), cache=out.cache)
        seconds.append(time.perf_counter() - began)
print(transformers.__version__, 1 / min(seconds))"""


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter with torch and transformers, such as .venv-oracle/bin/python")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    goals_met = True
    with tempfile.TemporaryDirectory() as folder:
        num_parameters = random_model.write(MODEL, Path(folder))
        command = [arguments.python, "-c", TRANSFORMERS_SCRIPT, folder, str(arguments.threads), str(WORKLOAD.prompt)]
        version, printed_speed = subprocess.check_output(command, text=True).split()
        their_speed = float(printed_speed)
        print(f"{num_parameters / 1e6:.0f} million parameters; transformers {version}.\n")
        print_header("Weights and cache", "Tokens/s", "transformers", "Ratio", "Goal")
        for dtype in "float32", "auto":
            with LLM(folder, backend="cpu", dtype=dtype, threads=arguments.threads, skip_tokenizer_init=True) as llm:
                our_speed = measure(llm, WORKLOAD).tokens_per_s
            goals_met &= our_speed >= GOAL * their_speed
            print_row(dtype, f"{our_speed:.1f}", f"{their_speed:.2f}", f"{our_speed / their_speed:.1f}", GOAL)
    exit_with_verdict(goals_met)


if __name__ == "__main__":
    main()
