"""From `speculative_config` to a Speculator. A new method is one more case here."""

from collections.abc import Mapping
from dataclasses import replace

from engine.config import CacheGroup, EngineError
from engine.program.backend import Backend
from engine.speculative.draft_model import DraftModelProposer
from engine.speculative.mtp import MtpProposer
from engine.speculative.ngram import NgramProposer
from engine.speculative.proposer import Proposer
from engine.speculative.speculator import Speculator
from engine.weights.checkpoint import Checkpoint
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from engine.worker.progress import progress_bar


def create_draft_runner(target: EngineConfig) -> ModelRunner | None:
    """A draft model, not yet loaded. It is small, so it is not split: it runs in the scheduler's process."""
    settings = target.options.speculation
    if not settings or settings.model is None:
        return None
    checkpoint = Checkpoint(settings.model, settings.revision)
    ours, theirs = (
        one.config("tokenizer.json").section("model").values.get("vocab") for one in (target.checkpoint, checkpoint)
    )
    if ours and theirs and ours != theirs:
        raise EngineError(
            f"the draft model {checkpoint.name} has another vocabulary than {target.checkpoint.name}, so its drafts "
            "would be noise; take a smaller model of the same family"
        )
    length = target.options.max_model_len or target.plan().model.max_positions  # which may be more than its own
    options = replace(target.options, tensor_parallel_size=1, enable_expert_parallel=False, max_model_len=length)
    return ModelRunner(EngineConfig(checkpoint, checkpoint.config("config.json", required=True), options), Placement())


def create_speculator(
    target: EngineConfig, backend: Backend, draft: ModelRunner | None, pool_sizes: Mapping[CacheGroup, int]
) -> Speculator | None:
    options, settings = target.options, target.options.speculation
    if not settings:
        return None
    proposer: Proposer
    if draft:
        with progress_bar("Loading the draft model") as advance:
            sizes = options.budget.max_step_tokens, options.block_size, target.plan().model.vocab_size
            proposer = DraftModelProposer(draft.load(pool_sizes, advance), *sizes)
    elif options.uses_mtp:
        proposer = MtpProposer(backend)
    else:
        proposer = NgramProposer(settings.lookup)
    return Speculator(proposer, settings)
