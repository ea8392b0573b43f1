"""Creates the Speculator that `speculative_config` asks for. A new method is one more case in `create_speculator`."""

from collections.abc import Mapping
from dataclasses import replace

from engine.config import CacheGroup, EngineError, JsonConfig
from engine.program.backend import Backend
from engine.speculative.draft_model import DraftModelProposer
from engine.speculative.mtp import MtpProposer
from engine.speculative.ngram import NgramProposer
from engine.speculative.proposer import Proposer
from engine.speculative.speculator import Speculator
from engine.weights.loading import open_checkpoint
from engine.worker.model_runner import EngineConfig, ModelRunner, Placement
from engine.worker.progress import progress_bar


def create_draft_runner(target: EngineConfig) -> ModelRunner | None:
    """Returns the runner of the draft model, if there is one, with no weights loaded yet.

    A draft model is small, so it is never sharded. It runs in the scheduler's process.
    """
    config = target.options.speculation
    if not config or config.model is None:
        return None
    checkpoint = open_checkpoint(config.model, config.revision)
    if _vocabularies_differ(target.checkpoint.config("tokenizer.json"), checkpoint.config("tokenizer.json")):
        raise EngineError(
            f"the draft model {checkpoint.name} has a different vocabulary from {target.checkpoint.name}, so its "
            "drafts would be rejected; use a smaller model of the same family"
        )
    # The draft model follows the target's sequences to their end, even beyond its own context length.
    max_model_len = target.options.max_model_len or target.plan().model.max_positions
    options = replace(target.options, tensor_parallel_size=1, enable_expert_parallel=False, max_model_len=max_model_len)
    options = replace(options, enable_lora=False)
    engine_config = EngineConfig(checkpoint, checkpoint.config("config.json", required=True), options)
    return ModelRunner(engine_config, Placement())


def create_speculator(
    target: EngineConfig, backend: Backend, draft_runner: ModelRunner | None, pool_sizes: Mapping[CacheGroup, int]
) -> Speculator | None:
    """Returns None without speculative decoding. `backend` is the target model's. A draft model is loaded here."""
    options = target.options
    config = options.speculation
    if not config:
        return None
    proposer: Proposer
    if draft_runner:
        with progress_bar("Loading the draft model") as advance:
            draft_backend = draft_runner.load(pool_sizes, advance)
        vocab_size = target.plan().model.vocab_size
        proposer = DraftModelProposer(draft_backend, options.budget.max_step_tokens, options.block_size, vocab_size)
    elif options.uses_mtp:
        proposer = MtpProposer(backend)
    else:
        proposer = NgramProposer(config.ngram_lengths)
    return Speculator(proposer, config)


def _vocabularies_differ(target: JsonConfig, draft: JsonConfig) -> bool:
    """Compares the ordinary tokens of two tokenizer.json files. A missing vocabulary differs from no other.

    Added tokens are left out, because a GGUF file lists them in the vocabulary and a folder often does not.
    """
    added_tokens = _added_tokens(target) | _added_tokens(draft)
    target_tokens, draft_tokens = _ordinary_tokens(target, added_tokens), _ordinary_tokens(draft, added_tokens)
    return bool(target_tokens and draft_tokens) and target_tokens != draft_tokens


def _added_tokens(tokenizer: JsonConfig) -> set[str]:
    entries = [entry for entry in tokenizer.items("added_tokens") if isinstance(entry, dict)]
    return {JsonConfig(entry, tokenizer.name("added_tokens")).text("content") for entry in entries}


def _ordinary_tokens(tokenizer: JsonConfig, added_tokens: set[str]) -> object:
    vocabulary = tokenizer.section("model").values.get("vocab")
    if not isinstance(vocabulary, dict):  # a Unigram vocabulary is a list, and never comes from a GGUF file
        return vocabulary
    return {piece: token for piece, token in vocabulary.items() if piece not in added_tokens}
