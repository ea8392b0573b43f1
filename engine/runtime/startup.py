"""From a model's name to a running Engine. Whatever can be refused is refused before the weights are fetched."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress

from engine.backends import create_backend
from engine.models import family_of
from engine.program.backend import Backend, Setup
from engine.runtime.core import Engine
from engine.runtime.host import usable_cores, usable_memory
from engine.runtime.intake import Intake
from engine.runtime.options import Options
from engine.runtime.sizing import PoolSize, size_pool
from engine.scheduling.pages import PagePool
from engine.scheduling.scheduler import Scheduler
from engine.spec import CacheLayout, Config, EngineError, ModelSpec, SamplingParams, ShardPlan
from engine.spec.errors import check_integer
from engine.text.chat import ChatTemplate, special_tokens
from engine.text.tokenizer import Tokenizer
from engine.weights.checkpoint import Checkpoint
from engine.weights.tensors import TensorFiles


def start(model: str | os.PathLike[str], options: Options) -> Engine:
    budget = options.budget
    checkpoint = Checkpoint(model, options.revision)
    config, generation = checkpoint.config("config.json", required=True), checkpoint.config("generation_config.json")
    family = family_of(config)
    spec = family.spec(config)
    plan = ShardPlan(spec)
    layout = CacheLayout.of(plan, options.kv_dtype, options.block_size)
    program = family.record(plan, config)

    defaults = _default_params(generation)
    eos_tokens = _eos_tokens(generation if "eos_token_id" in generation else config)
    tokenizer = template = None
    if not options.skip_tokenizer_init:
        tokenizer, template, own_eos = _text(checkpoint)
        eos_tokens |= own_eos

    setup = Setup(program, budget, options.dtype, options.quantization, options.threads or usable_cores())
    backend = create_backend(options.backend, options.device, setup)
    _fit(options, backend, layout, spec, backend.weight_bytes(lambda _: "bfloat16"))  # no checkpoint is narrower
    weights = TensorFiles(checkpoint, program.tensors)
    weight_bytes = backend.weight_bytes(weights.dtype)
    size = _fit(options, backend, layout, spec, weight_bytes)
    with _progress_bar("Loading weights") as advance:
        backend.load(weights, layout, size.pages, advance)

    pool = PagePool(size.pages, size.idle_limit)
    scheduler = Scheduler(budget, layout, pool, prefix_caching=options.enable_prefix_caching)
    eos = frozenset(token for token in eos_tokens if 0 <= token < spec.vocab_size)  # no other can ever be drawn
    seeds = random.Random(None if options.seed is None else int(options.seed))
    intake = Intake(tokenizer, template, spec.vocab_size, size.max_model_len, eos, defaults, seeds)
    return Engine(program, backend, weight_bytes, scheduler, intake)


def _fit(options: Options, backend: Backend, layout: CacheLayout, spec: ModelSpec, weight_bytes: int) -> PoolSize:
    device_memory = backend.device_memory()
    return size_pool(
        options,
        layout,
        spec.max_positions,
        model_bytes=weight_bytes + backend.buffer_bytes,
        memory=usable_memory() if device_memory is None else int(device_memory * options.gpu_memory_utilization),
        on_host=device_memory is None,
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


@contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Shown only on a terminal, and gone when done."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=1)
        yield lambda share: bar.advance(task, share)
