"""A real decode node, fed by a real prefill node, with every slot full and every draft present."""

import pytest

from engine import SamplingParams
from engine.program.ops import MAIN_PROGRAM
from tests.regression.checkpoints import GLM, write_drafting
from tests.regression.devices import every_device
from tests.regression.nodes import NodePair

PROMPT, MADE = [7] * 5, 9
PARAMS = SamplingParams(temperature=0, max_tokens=MADE, ignore_eos=True, logit_bias={7: 100})  # ngram always matches
every_method = pytest.mark.parametrize("method", ["mtp", "ngram", "draft_model"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_drafting(tmp_path_factory.mktemp("model"), GLM.but(num_hidden_layers=1))


def drafting(folder, method, drafts):
    own = {"draft_model": {"model": folder}, "ngram": {"prompt_lookup_min": 1}}.get(method, {})
    return {"speculative_config": {"method": method, "num_speculative_tokens": drafts, "adaptive": False} | own}


def watch(engine, most):
    """The tokens that each sequence has in each step."""
    steps, execute = [], engine.backend.execute

    def watched(program, batch):
        if program != MAIN_PROGRAM:
            return execute(program, batch)
        chunks = batch.chunks
        steps.append([chunk.stop - chunk.start for chunk in chunks])
        due = [sequence for sequence in engine.scheduler.running if not sequence.awaits_remote_kv]
        assert len(chunks) == len(due) and min(steps[-1]) > 0, "a sequence is starved"
        assert sum(steps[-1]) <= engine.scheduler.budget.max_step_tokens == most
        return execute(program, batch)

    engine.backend.execute = watched
    return steps


@every_device
@every_method
@pytest.mark.parametrize(("seqs", "drafts"), [(2, 1), (3, 2), (5, 3)])
def test_a_full_step_fits_a_decode_node_and_starves_nobody(device, folder, method, seqs, drafts):
    with NodePair(folder, decode={"max_num_seqs": seqs}, **device.options(**drafting(folder, method, drafts))) as pair:
        steps = watch(pair.decode, seqs * (drafts + 1))
        completions = [pair.add(PROMPT, PARAMS)[0] for _ in range(seqs + 1)]
        pair.decode.step()  # fills the slots. The next waits for all of their KV, so that they are in step.
        pair.run(lambda: pair.receiver.transfer_stats.transfers == seqs, decode=False)
        pair.run(pair.is_idle)
    assert steps[:2] == [[1] * seqs, [drafts + 1] * seqs], "the prompts' last tokens, and then a full step"
    assert [completion.take_output().token_ids for completion in completions] == [[7] * MADE] * (seqs + 1)


@every_device
@every_method
def test_a_full_step_fits_a_mixed_node_with_no_token_to_spare(device, folder, method):
    with device.load(folder, max_num_seqs=3, max_num_batched_tokens=9, **drafting(folder, method, 2)) as llm:
        steps = watch(llm._engine, 9)
        outputs = llm.generate([{"prompt_token_ids": [7]}] * 4, PARAMS)
    assert [3] * 3 in steps and [output.outputs[0].token_ids for output in outputs] == [[7] * MADE] * 4


@every_device
def test_a_decode_nodes_buffers_follow_its_slots_and_drafts_alone(device, folder):
    def buffer_bytes(drafts, **options):
        with NodePair(folder, decode=options, **device.options(**drafting(folder, "mtp", drafts))) as pair:
            return pair.decode.backend.buffer_bytes

    four_tokens = buffer_bytes(3, max_num_seqs=1, max_num_batched_tokens=4096)
    eight_tokens = buffer_bytes(3, max_num_seqs=2, max_num_batched_tokens=1)
    if device.backend in ("cpu", "paddle"):
        assert buffer_bytes(1, max_num_seqs=2) == four_tokens == eight_tokens / 2
    else:  # a GPU also holds page tables and attention's partial results, which do not go by tokens
        assert buffer_bytes(3, max_num_seqs=1, max_num_batched_tokens=1) == four_tokens < eight_tokens
