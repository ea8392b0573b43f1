"""Embeds sentences with ONNX Runtime, for embeddings.py. Its arguments are a model, the threads and a JSON file.

Sentences are sorted by length, as sentence-transformers does, so that a batch needs little padding.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

BATCH_SIZES = (32, 4)  # the default of sentence-transformers, and a size with almost no padding


def embed(
    session: onnxruntime.InferenceSession, tokenizer: Tokenizer, sentences: list[str], batch_size: int
) -> NDArray[np.float32]:
    order = np.argsort([len(sentence) for sentence in sentences])
    batches = []
    for first in range(0, len(sentences), batch_size):
        encodings = tokenizer.encode_batch([sentences[index] for index in order[first : first + batch_size]])
        token_ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        inputs = {"input_ids": token_ids, "attention_mask": mask, "token_type_ids": np.zeros_like(token_ids)}
        sums = np.einsum("btd,bt->bd", session.run(None, inputs)[0], mask.astype(np.float32))
        batches.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.concatenate(batches)[np.argsort(order)]


def main() -> None:
    model, threads, sentences_file = sys.argv[1:]
    sentences = json.loads(Path(sentences_file).read_text("utf-8"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(hf_hub_download(model, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.no_truncation()

    embeddings = embed(session, tokenizer, sentences, BATCH_SIZES[0])  # a warm-up
    seconds = {}
    for batch_size in BATCH_SIZES:
        start_time = time.perf_counter()
        embed(session, tokenizer, sentences, batch_size)
        seconds[f"{batch_size} sentences"] = time.perf_counter() - start_time
    print(json.dumps({"seconds": seconds, "embeddings": embeddings.tolist()}))


if __name__ == "__main__":
    main()
