"""Times OpenVINO GenAI on a GGUF file. peers.py runs it as `openvino_side.py GGUF THREADS`, on OpenVINO's Python.

It prints `{}` once the model has loaded. Each line of its input then gives a number of sequences, a prompt length and a
number of decode steps, and is answered by a line of JSON.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

GENERATOR = np.random.default_rng(0)  # gives new prompts each time, so that none is found in a cache


def speed(pipeline: openvino_genai.LLMPipeline, sequences: int, prompt: int, decode: int) -> float:
    """Returns the tokens per second of the decode steps, or of the prefill if `decode` is 0."""
    token_ids = GENERATOR.integers(100, 30000, (sequences, prompt))
    tokens = openvino_genai.TokenizedInputs(openvino.Tensor(token_ids), openvino.Tensor(np.ones_like(token_ids)))
    config = openvino_genai.GenerationConfig(max_new_tokens=decode + 1, ignore_eos=True)
    start_time = time.perf_counter()
    result = pipeline.generate(tokens, config)
    seconds = time.perf_counter() - start_time
    assert [len(output) for output in result.tokens] == [decode + 1] * sequences
    if not decode:
        return sequences * prompt / seconds
    steps = result.perf_metrics.raw_metrics
    assert steps.m_batch_sizes[-decode:] == [sequences] * decode, "some prompts were computed among the timed steps"
    milliseconds = steps.m_new_token_times[-1] - steps.m_new_token_times[-decode - 1]
    return sequences * decode / milliseconds * 1e3


def main() -> None:
    pipeline = openvino_genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2]))
    for warm_up in (1, 64, 2), (16, 2, 2):
        speed(pipeline, *warm_up)
    print("\n{}", flush=True)
    for line in sys.stdin:
        print("\n" + json.dumps({"tokens_per_s": speed(pipeline, *map(int, line.split()))}), flush=True)


if __name__ == "__main__":
    main()
