"""Asks sentence-transformers for embeddings and scores."""

import tempfile
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.engine.pooling_cases import POOLING_CASES, QUERY, REAL_EMBEDDING_MODELS, REAL_RERANKER, TEXTS

OPTIONS = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}


def outputs(model, is_reranker):
    if is_reranker:
        pairs = [(QUERY, text) for text in TEXTS] + [(TEXTS[-1], QUERY), (TEXTS[-1], TEXTS[-1][1:])]
        values = CrossEncoder(str(model), **OPTIONS).predict(pairs, batch_size=1)
    else:
        values = SentenceTransformer(str(model), **OPTIONS).encode(list(TEXTS), batch_size=1)
    return values.astype(float).round(5).tolist()


def pooling_results():
    results = {}
    for name, case in POOLING_CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = outputs(case.write(Path(folder)), case.is_reranker)
    return results | {name: outputs(name, name == REAL_RERANKER) for name in (*REAL_EMBEDDING_MODELS, REAL_RERANKER)}
