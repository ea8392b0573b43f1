"""The policy, words and templates that apply in a folder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checks.model.errors import CannotCheck, nearest
from checks.model.policy import Policy
from checks.model.words import Lang, Words
from checks.report.templates import BUILT_IN, Templates
from checks.sources.git import NoRepository, Repository
from checks.sources.policy_file import FoundPolicy, find_policy
from checks.sources.text import read_text, read_toml


@dataclass(frozen=True)
class Settings:
    start: Path
    top: Path  # of the repository, or `start` outside one
    repository: Repository | None
    found: FoundPolicy
    templates: Templates

    @property
    def policy(self) -> Policy:
        return self.found.policy

    @property
    def say(self) -> Words:
        return self.templates.say


def read_settings(start: Path, lang: Lang | None) -> Settings:
    try:
        repository = Repository.around(start)
    except NoRepository:
        repository = None  # linting a title needs none
    top = repository.top if repository else start
    found = find_policy(start, top)
    folder = (found.file.parent if found.file else top) / found.policy.templates

    for path in folder.glob("*.*"):
        if (BUILT_IN / (meant := re.sub(r"(\.jinja2?)?$", ".j2", path.name, count=1))).is_file():
            raise CannotCheck(f"{path} overrides nothing.", f"Name it `{meant}`.")

    def own(name: str) -> str | None:
        return next((read_text(path, "the template") for path in folder.glob("*.*") if path.name == name), None)

    return Settings(start, top, repository, found, Templates(_words(lang or found.policy.lang, folder), own))


def default_settings(repository: Repository, lang: Lang | None) -> Settings:
    """For saying why a repository's own cannot be used."""
    templates = Templates(Words(lang or "en", _built_in(lang or "en")), lambda _: None)
    return Settings(repository.top, repository.top, repository, FoundPolicy(Policy(), None), templates)


def _built_in(lang: Lang) -> dict[str, str]:
    return dict(pair for path in BUILT_IN.glob(f"words/*{lang}.toml") for pair in _flat(read_toml(path)))


def _words(lang: Lang, folder: Path) -> Words:
    name, sentences = f"words/{lang}.toml", _built_in(lang)
    for key, sentence in _flat(read_toml(folder / name)) if (folder / name).is_file() else ():
        if key not in sentences:
            raise CannotCheck(f"{folder / name}: unknown key `{key}`.", nearest(key, sentences))
        sentences[key] = sentence
    return Words(lang, sentences)


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, str(value))]
