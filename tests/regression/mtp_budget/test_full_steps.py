"""A real engine under each role's budget, with every slot full and every draft present."""

import pytest

from engine import SamplingParams
from engine.runtime.options import Options
from engine.spec import StepBudget
from tests.regression.checkpoints import GLM, write_drafting
from tests.regression.devices import every_device

PARAMS = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True, logit_bias={7: 100})  # so ngram always matches


@every_device
@pytest.mark.parametrize("method", ["mtp", "ngram", "draft_model"])
@pytest.mark.parametrize(("role", "seqs", "drafts"), [("decode", 2, 1), ("decode", 5, 3), ("mixed", 3, 2)])
def test_a_full_step_fits_and_starves_nobody(device, tmp_path, monkeypatch, method, role, seqs, drafts):
    full = seqs * (drafts + 1)
    monkeypatch.setattr(Options, "budget", StepBudget(seqs, 512 if role == "decode" else full, drafts, role))
    folder = write_drafting(tmp_path, GLM.but(num_hidden_layers=2))
    own = {"draft_model": {"model": folder}, "ngram": {"prompt_lookup_min": 1}}.get(method, {})
    config = {"method": method, "num_speculative_tokens": drafts, "adaptive": False} | own
    with device.load(folder, speculative_config=config) as llm:
        engine, steps = llm._engine, []
        step = engine.backend.step

        def watched(chunks, draws):
            steps.append([chunk.stop - chunk.start for chunk in chunks])
            assert len(chunks) == len(engine.scheduler.running) and min(steps[-1]) > 0, "a sequence is starved"
            assert sum(steps[-1]) <= engine.scheduler.budget.max_step_tokens == full
            return step(chunks, draws)

        engine.backend.step = watched
        outputs = llm.generate([{"prompt_token_ids": [7]}] * (seqs + 1), PARAMS)
    assert [drafts + 1] * seqs in steps
    assert [output.outputs[0].token_ids for output in outputs] == [[7] * 14] * (seqs + 1)
