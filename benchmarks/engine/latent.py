"""A random MLA model's decode after 4,096 tokens, beside transformers' in float32."""

import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

import random_model
from harness import print_header, print_row

from engine import LLM
from engine.cli.bench import Workload, measure
from tests.regression.checkpoints import DEEPSEEK

GOAL, LOAD = 3, Workload(1, 4096, 32)
SIZES = {"vocab_size": 8192, "hidden_size": 2048, "intermediate_size": 4096, "max_position_embeddings": 8192}
LAYERS = {"num_hidden_layers": 4, "first_k_dense_replace": 4, "num_attention_heads": 16, "num_key_value_heads": 16}
MLA = {"q_lora_rank": None, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MODEL = replace(DEEPSEEK, sparse=()).but(**SIZES, **LAYERS, **MLA)

# Its best single step, which is kinder than the mean that the engine is given.
THEIRS = """import sys, time, torch, transformers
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
    options = ArgumentParser(description=__doc__)
    options.add_argument("python", help="one that has torch and transformers, such as .venv-oracle/bin/python")
    options.add_argument("--threads", type=int, default=2)
    arguments, met = options.parse_args(), True
    with tempfile.TemporaryDirectory() as folder:
        parameters = random_model.write(MODEL, Path(folder))
        command = arguments.python, "-c", THEIRS, folder, str(arguments.threads), str(LOAD.prompt)
        version, theirs = subprocess.check_output(command, text=True).split()
        print(f"{parameters / 1e6:.0f} million parameters; transformers {version}.\n")
        print_header("Weights and cache", "Tokens/s", "transformers", "Ratio", "Goal")
        for dtype in "float32", "auto":
            with LLM(folder, backend="cpu", dtype=dtype, threads=arguments.threads, skip_tokenizer_init=True) as llm:
                ours = measure(llm, LOAD).tokens_per_s
            met &= ours >= GOAL * float(theirs)
            print_row(dtype, f"{ours:.1f}", f"{float(theirs):.2f}", f"{ours / float(theirs):.1f}", GOAL)
    sys.exit(0 if met else "Some goals are missed.")


if __name__ == "__main__":
    main()
