"""Finds changes to guarded files: the files that control how pull requests are checked.

Such a change could weaken the checks on itself or on every later pull request, so a maintainer has to approve it.
"""

import configparser
import posixpath
import tomllib
from collections.abc import Callable, Mapping

from checks.bot.policy import CODE_OWNERS, BotKeys
from checks.context import RunContext
from checks.core.change import ChangedFile
from checks.core.paths import PathSet, join_paths
from checks.core.policy import POLICY_FILE

_ALWAYS_GUARDED = ("/.github/workflows/", "/.github/actions/", "/action.y*ml", ".coveragerc*", POLICY_FILE)

_SectionReader = Callable[[str], dict[str, object]]
"""Parses a configuration file, and returns only the sections that configure `checks` or coverage.py."""


def changed_guarded_files(run_context: RunContext) -> list[str]:
    keys = BotKeys.of(run_context.policy)
    patterns = list(_ALWAYS_GUARDED)
    for path in (run_context.policy.templates, keys.agreement.signers):
        if path:
            patterns.append("/" + join_paths("", path))
    if any(CODE_OWNERS in approval.reviewers for approval in keys.approvals):
        patterns.append(CODE_OWNERS)
    guarded_by_default = PathSet(patterns)
    guarded_by_policy = PathSet(keys.bot.guarded, run_context.project.root)

    def is_guarded(path: str | None) -> bool:
        return path is not None and (path in guarded_by_default or path in guarded_by_policy)

    changed = []
    for file in run_context.change.files:
        if is_guarded(file.path) or is_guarded(file.old_path) or _changes_guarded_sections(run_context, file):
            changed.append(file.path)
    return changed


def _changes_guarded_sections(run_context: RunContext, file: ChangedFile) -> bool:
    """Return whether the settings of `checks` or coverage.py change in a file that many tools share."""
    read_sections = _SECTION_READERS.get(posixpath.basename(file.path))
    if read_sections is None and file.old_path:
        read_sections = _SECTION_READERS.get(posixpath.basename(file.old_path))
    if read_sections is None:
        return False

    old_text = ""
    if file.old_blob:
        (old_content,) = run_context.repository.read_blobs([file.old_blob])
        old_text = old_content.decode("utf-8-sig", "replace")
    try:
        old_sections = read_sections(old_text)
        new_sections = read_sections(run_context.project.source(file.path))
    except (tomllib.TOMLDecodeError, configparser.Error, RecursionError):
        return True  # a file that cannot be parsed may hide any change
    if file.old_path and old_sections:
        return True  # renaming the file takes its settings out of effect
    return old_sections != new_sections


def _read_toml_sections(text: str) -> dict[str, object]:
    tools = tomllib.loads(text).get("tool")
    if not isinstance(tools, dict):
        return {}
    return {name: tools[name] for name in ("checks", "coverage") if name in tools}


def _read_ini_sections(text: str) -> dict[str, object]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return {name: dict(section) for name, section in parser.items() if name.startswith("coverage:")}


_SECTION_READERS: Mapping[str, _SectionReader] = {
    "pyproject.toml": _read_toml_sections,
    "setup.cfg": _read_ini_sections,
    "tox.ini": _read_ini_sections,
}
