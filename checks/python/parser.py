"""Parses the project's Python source, which may use newer syntax than the Python that runs `checks`.

The parsing itself is done by extractors: functions in `checks/standalone/` that turn source code into plain facts. An
extractor first runs in this process, which is fast. Source that this Python rejects is then sent to the same extractor
in the project's interpreter, if one may be started. Source that neither can parse has no facts, and each caller then
assumes the worst about it.
"""

import hashlib
import inspect
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from checks.core.hashing import short_hash
from checks.git.cache import Cache
from checks.python.syntax import MAX_PARSED_CHARACTERS
from checks.standalone import paddock_checks_extract

Facts = TypeVar("Facts")
Extractor = Callable[[str], Facts]

_TIMEOUT_SECONDS = 300
_MAX_CACHE_ENTRIES_PER_USED_ENTRY = 2  # leaves room for the files of other branches


class SourceParser:
    """Runs extractors, and remembers their results by the content of the source."""

    def __init__(self, project_python: Path | None = None, disk_cache: Cache | None = None) -> None:
        """Without `project_python`, no process is ever started."""
        self._project_python = project_python
        self._disk_cache = disk_cache
        # Both of these hold facts by extractor, and then by the digest of the source.
        self._results: dict[Extractor[Any], dict[str, Any]] = defaultdict(dict)
        self._stored: dict[Extractor[Any], dict[str, Any]] = defaultdict(dict)

    def extract(self, extractor: Extractor[Facts], source: str) -> Facts | None:
        """Return the extractor's facts about `source`, or None if it cannot be parsed."""
        return self.extract_all(extractor, [source])[0]

    def extract_all(self, extractor: Extractor[Facts], sources: Sequence[str]) -> list[Facts | None]:
        """Return the facts about each source, starting the project's interpreter at most once."""
        results, stored = self._results[extractor], self._stored[extractor]
        digests = [_digest(source) for source in sources]
        rejected = {}
        for digest, source in zip(digests, sources, strict=True):
            if digest in results:
                continue
            results[digest] = stored[digest] if digest in stored else _extract_in_process(extractor, source)
            if results[digest] is None:
                rejected[digest] = source
        if rejected and self._project_python:
            results.update(_extract_in_subprocess(self._project_python, extractor, rejected))
        return [results[digest] for digest in digests]

    @contextmanager
    def cached_on_disk(self, extractor: Extractor[Any]) -> Iterator[None]:
        """Keep the extractor's results between runs. This pays off for a block that reads much of the project."""
        if self._disk_cache is None:
            yield
            return
        cache_name = f"parsed/{extractor.__name__}.json"
        extractor_code = Path(inspect.getfile(extractor)).read_bytes()
        version = short_hash(extractor_code, sys.version, self._project_python)
        stored = self._stored[extractor]
        with suppress(ValidationError):  # a damaged cache only costs the time to parse again
            stored.update(_validate(extractor, self._disk_cache.read(cache_name).get(version, {})))

        yield

        used = {digest: facts for digest, facts in self._results[extractor].items() if facts is not None}
        if used.keys() <= stored.keys():
            return
        unused = [entry for entry in stored.items() if entry[0] not in used]
        kept = [*used.items(), *unused][: _MAX_CACHE_ENTRIES_PER_USED_ENTRY * len(used)]
        self._disk_cache.write(cache_name, json.dumps({version: dict(kept)}))


def _digest(source: str) -> str:
    return hashlib.blake2b(source.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _extract_in_process(extractor: Extractor[Facts], source: str) -> Facts | None:
    if len(source) > MAX_PARSED_CHARACTERS:
        return None
    return paddock_checks_extract.try_extract(extractor, source)


def _extract_in_subprocess(python: Path, extractor: Extractor[Any], sources: dict[str, str]) -> dict[str, Any]:
    """Return the facts under the keys of `sources`, or nothing if the interpreter does not work.

    A broken interpreter is not reported here, because the step that runs the tests on it gives a better message.
    """
    module_name = extractor.__module__.rpartition(".")[2]
    # -I and -S keep the project's modules, its .pth files and its sitecustomize from being loaded.
    command = [str(python), "-I", "-S", "-B", paddock_checks_extract.__file__, module_name, extractor.__name__]
    request = json.dumps(list(sources.values())).encode()
    try:
        finished = subprocess.run(command, input=request, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
        return _validate(extractor, dict(zip(sources, json.loads(finished.stdout), strict=True)))
    except (OSError, subprocess.SubprocessError, ValueError):
        return {}


def _validate(extractor: Extractor[Any], facts_by_digest: object) -> dict[str, Any]:
    """Turn facts that were read from JSON back into the type that the extractor returns."""
    return _type_adapter(extractor).validate_python(facts_by_digest)


@cache
def _type_adapter(extractor: Extractor[Any]) -> TypeAdapter[dict[str, Any]]:
    facts_type = get_type_hints(extractor)["return"]
    return TypeAdapter(dict[str, facts_type | None])  # type: ignore[valid-type]
