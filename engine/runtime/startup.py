"""From a model's name to a running Engine. Whatever can be refused is refused before the weights are fetched."""

import logging
import os
import random
from typing import Any

from engine.program.backend import queues
from engine.program.cost import cost_doubling_position
from engine.runtime.core import Engine
from engine.runtime.intake import Intake
from engine.runtime.options import Options
from engine.runtime.progress import progress_bar
from engine.runtime.queued import QueuedEngine
from engine.runtime.rank import Blueprint, Rank, Seat
from engine.runtime.ranks.group import RankGroup
from engine.runtime.sizing import Needs, PoolSize, fit, in_words
from engine.runtime.speculation.startup import create_speculator, draft_rank
from engine.runtime.transfer.cargo import Cargo
from engine.scheduling.pages import PagePool
from engine.scheduling.scheduler import Scheduler
from engine.spec import Config, EngineError, SamplingParams
from engine.spec.errors import check_integer
from engine.text.chat import ChatTemplate, special_tokens
from engine.text.tokenizer import Tokenizer
from engine.weights.checkpoint import Checkpoint


def start(model: str | os.PathLike[str], options: Options) -> Engine:
    budget = options.budget
    checkpoint = Checkpoint(model, options.revision)
    config, generation = checkpoint.config("config.json", required=True), checkpoint.config("generation_config.json")
    blueprint = Blueprint(checkpoint, config, options)
    whole = blueprint.plan()
    spec, layout, program = whole.model, blueprint.layout(whole), blueprint.program(whole)

    defaults = _default_params(generation)
    eos_tokens = _eos_tokens(generation if "eos_token_id" in generation else config)
    tokenizer = template = None
    if not options.skip_tokenizer_init:
        tokenizer, template, own_eos = _text(checkpoint)
        eos_tokens |= own_eos

    draft = draft_rank(blueprint)
    ranks = _ranks(blueprint)
    try:
        fit(options, ranks.needs() + (draft.needs() if draft else []), spec.max_positions)
        needs = ranks.fetch()
        if ranks.stored_head_differs():  # only the weights can tell, so the ranks must start again
            ranks.close()
            blueprint = blueprint.untied()
            program, ranks = blueprint.program(blueprint.plan()), _ranks(blueprint)
            ranks.needs()
            needs = ranks.fetch()
        all_needs = needs + (draft.fetch() if draft else [])
        if draft and draft.stored_head_differs():
            draft.close()
            draft = Rank(draft.blueprint.untied(), Seat())
            all_needs = needs + draft.fetch()
        size = fit(options, all_needs, spec.max_positions)
        _announce(options, all_needs, size, spec.max_positions)
        with progress_bar("Loading weights") as advance:
            backend = ranks.load(size.pages, advance)
        speculator = create_speculator(blueprint, backend, draft, size.pages)
        cargo = None if options.role == "mixed" else Cargo(blueprint, backend, ranks.weights_digest(), draft)
    except BaseException:
        ranks.close()
        raise

    scheduler = Scheduler(
        budget,
        layout,
        PagePool(size.pages),
        prefix_caching=options.enable_prefix_caching,
        lookahead=int(spec.has_mtp),
        cost_doubling_position=cost_doubling_position(program),
    )
    eos = frozenset(token for token in eos_tokens if 0 <= token < spec.vocab_size)  # no other can ever be drawn
    seeds = random.Random(None if options.seed is None else int(options.seed))
    intake = Intake(tokenizer, template, spec.vocab_size, size.max_model_len, eos, defaults, seeds)
    kind = QueuedEngine if queues(backend) else Engine
    return kind(program, backend, sum(own.weight_bytes for own in needs), scheduler, intake, speculator, cargo)


def _ranks(blueprint: Blueprint) -> Rank | RankGroup:
    options = blueprint.options
    alone = options.tensor_parallel_size == 1 and options.distributed_executor_backend == "mp"
    return Rank(blueprint, Seat()) if alone else RankGroup(blueprint)


def _announce(options: Options, needs: list[Needs], size: PoolSize, max_positions: int) -> None:
    log, tokens = logging.getLogger("engine"), size.pages * options.block_size
    weights, pool = sum(own.weight_bytes for own in needs), sum(size.pages * own.layout.page_bytes for own in needs)
    log.info("Loading %s of weights, with a KV pool of %s for %d tokens", in_words(weights), in_words(pool), tokens)
    if size.max_model_len < (options.max_model_len or max_positions):
        log.warning(
            "The KV pool holds %d tokens, so that is the context, and not the model's %d. "
            "Give the pool more memory, or set max_model_len.",
            *(tokens, max_positions),
        )


def _text(checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate, set[int]]:
    """The tokeniser, the chat template, and the tokeniser's own end token."""
    definition = checkpoint.text("tokenizer.json")
    if definition is None:
        raise EngineError(
            f"{checkpoint.name} has no tokenizer.json; save one with transformers' `save_pretrained`, "
            "or set skip_tokenizer_init and give token ids"
        )
    tokenizer, config = Tokenizer(definition), checkpoint.config("tokenizer_config.json")
    if "eos_token" not in config:  # older checkpoints name their special tokens apart
        config = Config({**config.values, **checkpoint.config("special_tokens_map.json").values}, config.source)
    eos = tokenizer.token_id(special_tokens(config).get("eos_token", ""))
    return tokenizer, ChatTemplate(config, checkpoint.text("chat_template.jinja")), set() if eos is None else {eos}


def _eos_tokens(config: Config) -> set[int]:
    value = config.values.get("eos_token_id")
    listed = value if isinstance(value, list) else [value]
    return {check_integer(config.name("eos_token_id"), token, -1) for token in listed if token is not None}


def _default_params(generation: Config) -> SamplingParams:
    """The checkpoint's advice. As in transformers, it is greedy unless `do_sample` is set."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    advice: dict[str, Any] = {name: generation.values[name] for name in names if name in generation}
    if not generation.flag("do_sample"):
        advice["temperature"] = 0.0
    if "max_new_tokens" in generation:
        advice["max_tokens"] = generation.integer("max_new_tokens")
    try:
        return SamplingParams(**advice)
    except EngineError as error:
        raise EngineError(f"{generation.source}: {error}") from None
