"""Asks transformers for what the engine's tests expect. `make oracle` runs it, in an environment of its own.

It fails if a result differs from the stored one by more than the tolerance. With --write, it stores such results.
"""

import json
import math
import sys
import tempfile
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import MtpModel

from tests.engine.checkpoints import CASES, MTP_CASES, OTHER_REAL_MODELS, PROMPT, REAL_MODEL, Case, probed_tokens
from tests.engine.lora_cases import LORA_CASES
from tests.engine.oracle.dequantize import dequantized_tensors
from tests.engine.oracle.images import random_image_results, real_image_results
from tests.engine.oracle.pooling import pooling_results
from tests.engine.quantized_cases import QUANTIZED_CASES

TOLERANCE = 2e-4  # torch sums in another order on another CPU
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}  # the others need round sizes
PROMPTS = ("The capital of France is", "def fibonacci(n):\n", "Émoji 🙂 and 中文 are")
CONVERSATION = (
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": "What is the capital of Japan?"},
)


def random_case(case, tensors=None, adapter=None):
    with tempfile.TemporaryDirectory() as folder:
        model, loading = AutoModelForCausalLM.from_pretrained(
            case.write(Path(folder), tensors), dtype=torch.float32, output_loading_info=True, **PLAIN
        )
        assert not any(loading.values()), loading
        model = model.float()  # transformers dequantises MXFP4 to bfloat16, which loses nothing
        if adapter:
            model = PeftModel.from_pretrained(model, adapter.write(Path(folder, "adapter"))).eval()
        rows = logprobs(model, PROMPT)[:-1]
        probed = [round(row[token].item(), 5) for i, row in enumerate(rows) for token in probed_tokens(i)]
        return {"logprobs": probed, "greedy": greedy(model, PROMPT, 12, eos_token_id=None)}


def quantized_case(case):
    return random_case(Case(settings=case.settings | {"quantization_config": None}), dequantized_tensors(case))


def mtp_case(case):
    """What the MTP layer drafts after each length of the prompt's greedy continuation, applied three times over."""
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(case.write(Path(folder)), dtype=torch.float32, **PLAIN)
        if case.family != "ernie4_5_moe":  # transformers knows only the numbers that published checkpoints give it
            model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{case.config['num_hidden_layers']}\..*"]
        mtp, drafts = MtpModel.from_pretrained(model), []
    made = greedy(model, PROMPT, 16, eos_token_id=None)
    for length in range(1, 13):
        tokens = PROMPT + made[:length]
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(3):
            positions = torch.arange(1, len(tokens))[None]
            state = mtp.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([tokens[1:]]))[:, -1:]
            tokens, hidden = [*tokens, mtp.shared_head(state).argmax().item()], torch.cat([hidden, state], dim=1)
        drafts.append(tokens[-3:])
    return drafts


def real_model(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def answer(prompt):
        tokens = tokenizer.encode(prompt)
        made = greedy(model, tokens, 24)
        rows = logprobs(model, tokens + made)[len(tokens) - 1 :]
        return {
            "prompt": prompt,
            "prompt_token_ids": tokens,
            "token_ids": made,
            "text": tokenizer.decode(made, skip_special_tokens=True, clean_up_tokenization_spaces=False),
            "logprobs": [round(rows[i, token].item(), 5) for i, token in enumerate(made)],
        }

    answers = {f"prompt-{i}": answer(prompt) for i, prompt in enumerate(PROMPTS)}
    if name != REAL_MODEL:  # GPT-2 has no chat template, and Granite's writes today's date
        return answers
    chat = tokenizer.apply_chat_template(list(CONVERSATION), tokenize=False, add_generation_prompt=True)
    return answers | {"chat": answer(chat) | {"messages": list(CONVERSATION)}}


def logprobs(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def greedy(model, tokens, count, **options):
    """With no cache: transformers' cache obeys a `sliding_window` that its Llama, like ours, ignores."""
    ids = torch.tensor([tokens])
    options |= {"do_sample": False, "use_cache": False, "max_new_tokens": count}
    made = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return made[0, len(tokens) :].tolist()


def same(kept, new):
    if isinstance(new, dict):
        return isinstance(kept, dict) and kept.keys() == new.keys() and all(same(kept[key], new[key]) for key in new)
    if isinstance(new, list):
        return isinstance(kept, list) and len(kept) == len(new) and all(map(same, kept, new))
    return math.isclose(kept, new, abs_tol=TOLERANCE) if isinstance(new, float) else kept == new


def compare_with_stored(name, results, write, is_complete):
    """Returns the entries of NAME.json that differ from `results`. With `write`, only those entries are replaced."""
    path = Path(__file__).with_name(f"{name}.json")
    stored = json.loads(path.read_text()) if path.exists() else {}
    changed = {key: result for key, result in results.items() if not same(stored.get(key), result)}
    obsolete = stored.keys() - results.keys() if is_complete else set()
    if write and (changed or obsolete):
        lines = []
        for key, result in (stored | changed).items():
            if key not in obsolete:
                lines.append(f"{json.dumps(key)}: {json.dumps(result, separators=(',', ':'))}")
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return [f"{path.name}: {key}" for key in [*changed, *obsolete]]


# What computes the results of each file but families.json.
OTHER_FILES = {
    "mtp": lambda: {name: mtp_case(case) for name, case in MTP_CASES.items()},
    "quantized": lambda: {name: quantized_case(case) for name, case in QUANTIZED_CASES.items()},
    "lora": lambda: {name: random_case(CASES[case.base], adapter=case) for name, case in LORA_CASES.items()},
    "pooling": pooling_results,
    "images": random_image_results,
    "real-smolvlm": real_image_results,
    "smollm2": partial(real_model, REAL_MODEL),
    **{file: partial(real_model, name) for file, name in OTHER_REAL_MODELS.items()},
}


@torch.no_grad()
def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("cases", nargs="*", help="names from CASES or OTHER_FILES; by default, all of them")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases).difference(CASES, OTHER_FILES):
        parser.error(f"CASES in tests/engine/checkpoints.py has no {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the MTP layers' tensors as unexpected

    chosen = arguments.cases or [*CASES, *OTHER_FILES]
    families = {name: random_case(CASES[name]) for name in chosen if name in CASES}
    different = compare_with_stored("families", families, arguments.write, is_complete=not arguments.cases)
    for name in chosen:
        if name in OTHER_FILES:
            different += compare_with_stored(name, OTHER_FILES[name](), arguments.write, is_complete=True)

    if not different:
        print(f"transformers {transformers.__version__} agrees with the stored results.")
    elif arguments.write:
        print("These entries were rewritten:", *different, sep="\n")
    else:
        sys.exit(
            "transformers disagrees with these entries; `make oracle WRITE=1` rewrites them:\n" + "\n".join(different)
        )


if __name__ == "__main__":
    main()
