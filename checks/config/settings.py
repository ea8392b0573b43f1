"""Loads the policy, messages and templates that apply in a folder."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from checks.config.policy_file import find_policy
from checks.config.registry import all_rules, policy_model
from checks.core.errors import CannotCheck, suggest_choice
from checks.core.files import read_text, read_toml
from checks.core.messages import Lang, MessageCatalog
from checks.core.policy import FoundPolicy
from checks.git.repository import NoRepository, Repository
from checks.report.templates import BUILT_IN, Templates
from checks.settings import Settings

_CHECKS_PACKAGE = Path(__file__).parents[1]


def read_settings(start: Path, lang: Lang | None) -> Settings:
    """Return the settings for a command that was started in the folder `start`. `lang` overrides the policy's."""
    try:
        repository = Repository.containing(start)
    except NoRepository:
        repository = None  # `checks lint` and `checks explain` work outside a repository
    top = repository.top if repository else start
    found_policy = find_policy(start, top)
    policy_folder = found_policy.file.parent if found_policy.file else top
    overrides_folder = policy_folder / found_policy.policy.templates

    _reject_misnamed_templates(overrides_folder)
    messages = _read_messages(lang or found_policy.policy.lang, overrides_folder)
    templates = Templates(messages, all_rules(), partial(_read_template_override, overrides_folder))
    return Settings(start, top, repository, found_policy, templates)


def default_settings(repository: Repository, lang: Lang | None) -> Settings:
    """Return the built-in settings. The bot uses them to report that a repository's own settings are broken."""
    lang = lang or "en"
    templates = Templates(MessageCatalog(lang, _built_in_sentences(lang)), all_rules(), lambda name: None)
    return Settings(repository.top, repository.top, repository, FoundPolicy(policy_model()(), None), templates)


def _reject_misnamed_templates(folder: Path) -> None:
    """Refuse a file such as `report.md` or `report.md.jinja`, which the user meant as an override."""
    for path in folder.glob("*.*"):
        intended_name = re.sub(r"(\.jinja2?)?$", ".j2", path.name, count=1)
        if (BUILT_IN / intended_name).is_file():
            raise CannotCheck(
                f"{path} overrides nothing, because no built-in template has that name.", f"Name it `{intended_name}`."
            )


def _read_template_override(folder: Path, name: str) -> str | None:
    # A template may ask for any name. Comparing it with the folder's listing keeps `../` from leading elsewhere.
    for path in folder.glob("*.*"):
        if path.name == name:
            return read_text(path, "the template")
    return None


def _read_messages(lang: Lang, overrides_folder: Path) -> MessageCatalog:
    sentences = _built_in_sentences(lang)
    overrides_file = overrides_folder / "words" / f"{lang}.toml"
    if overrides_file.is_file():
        for key, sentence in _flatten(read_toml(overrides_file)):
            if key not in sentences:
                raise CannotCheck(f"{overrides_file}: unknown key `{key}`.", suggest_choice(key, sentences))
            sentences[key] = sentence
    return MessageCatalog(lang, sentences)


def _built_in_sentences(lang: Lang) -> dict[str, str]:
    """Return the sentences that the templates share, and those that each package and each step keeps in its folder."""
    files = [
        BUILT_IN / "words" / f"{lang}.toml",
        *_CHECKS_PACKAGE.glob(f"*/messages.{lang}.toml"),
        *_CHECKS_PACKAGE.glob(f"steps/*/messages.{lang}.toml"),
    ]
    sentences: dict[str, str] = {}
    for file in files:
        sentences.update(_flatten(read_toml(file)))
    return sentences


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each value of a nested TOML table with its dotted key."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)
