"""`engine cache` shows how full the cache of packed weights is, or empties it."""

from argparse import Namespace

from engine.backends.cpu.weight_cache import WeightCache
from engine.config import EngineError
from engine.worker.sizing import format_bytes


def run(arguments: Namespace) -> None:
    cache = WeightCache.from_environment()
    try:
        if arguments.clear:
            cache.clear()
        files = cache.files()
    except OSError as error:
        raise EngineError(f"the weight cache cannot be {'cleared' if arguments.clear else 'read'}: {error}") from None
    used_bytes = sum(file.num_bytes for file in files)
    limit = f" of {format_bytes(cache.max_bytes)}" if cache.max_bytes else "; the cache is switched off"
    print(f"{cache.folder}: {len(files)} file(s), {format_bytes(used_bytes)}{limit}")
