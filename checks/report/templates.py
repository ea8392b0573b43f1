"""Loads and renders the Jinja2 templates.

A repository's own template replaces the built-in one of the same name, which it can still extend as `default/NAME`.
Every template runs in Jinja2's sandbox, because a repository's templates are not trusted code.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import (
    ChoiceLoader,
    FileSystemBytecodeCache,
    FunctionLoader,
    PrefixLoader,
    StrictUndefined,
    TemplateError,
    TemplateSyntaxError,
)
from jinja2.bccache import Bucket
from jinja2.sandbox import ImmutableSandboxedEnvironment

from checks.core.errors import CannotCheck
from checks.core.messages import MessageCatalog
from checks.core.rule import RuleCatalog

_PACKAGE = Path(__file__).parents[1]
# A wheel has the built-in templates inside the package, and a checkout has them beside it.
BUILT_IN = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


@dataclass(frozen=True)
class Templates:
    """Everything that rendering needs besides the report."""

    say: MessageCatalog
    rules: RuleCatalog
    read_override: Callable[[str], str | None]
    """Returns the source of the repository's own template with the given name, or None if it has none."""

    def render(
        self,
        name: str,
        escape: Callable[[Any], str] | None = None,
        filters: Mapping[str, Callable[..., Any]] | None = None,
        /,
        **variables: object,
    ) -> str:
        """Render a template. Each value that it prints goes through `escape`, or is HTML-escaped in `*.html.j2`."""
        built_in = FunctionLoader(_read_built_in)
        environment = ImmutableSandboxedEnvironment(
            loader=ChoiceLoader([PrefixLoader({"default": built_in}), FunctionLoader(self.read_override), built_in]),
            bytecode_cache=_bytecode_cache(),
            autoescape=name.endswith(".html.j2"),
            finalize=escape,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= filters or {}
        try:
            return environment.get_template(name).render(say=self.say, **variables)
        except (TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            location = f"{error.name}, line {error.lineno}" if isinstance(error, TemplateSyntaxError) else name
            raise CannotCheck(
                f"The template {location} failed: {error}",
                "If the repository overrides this template, correct or delete its copy.",
            ) from None


def _read_built_in(name: str) -> str | None:
    # A template may ask for any name. Comparing it with the folder's listing keeps `../` from leading elsewhere.
    for path in BUILT_IN.glob("*.*"):
        if path.name == name:
            return path.read_text(encoding="utf-8")
    return None


class _BestEffortBytecodeCache(FileSystemBytecodeCache):
    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):  # on a full disk, the template is simply compiled again next time
            super().dump_bytecode(bucket)


@cache
def _bytecode_cache() -> FileSystemBytecodeCache | None:
    """Return a cache of compiled templates, in the private temporary folder that Jinja2 makes for each user.

    Compiling would otherwise take a quarter of the time of `checks lint`.
    """
    # Jinja2 notices when a template changes. But it escapes constants while it compiles, so the cache must also be
    # dropped when our escaping code changes.
    last_modified = max(path.stat().st_mtime_ns for path in Path(__file__).parent.glob("*.py"))
    try:
        return _BestEffortBytecodeCache(pattern=f"checks-{last_modified}-%s")
    except (OSError, RuntimeError):  # there is no usable temporary folder
        return None
