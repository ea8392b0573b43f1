"""Finds and runs the Jinja2 templates. A repository's own come before the built-in ones, and all are sandboxed."""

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
# A wheel carries the folder inside the package; a checkout has it at the top.
BUILT_IN = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


@dataclass(frozen=True)
class Templates:
    say: MessageCatalog
    rules: RuleCatalog
    own: Callable[[str], str | None]  # the repository's version of a template, if it has one

    def render(
        self,
        name: str,
        escape: Callable[[Any], str] | None = None,
        filters: Mapping[str, Callable[..., Any]] | None = None,
        /,
        **context: object,
    ) -> str:
        """Every value that the template prints goes through `escape`, or through HTML escaping in a page."""
        built_in = FunctionLoader(_built_in)
        environment = ImmutableSandboxedEnvironment(
            loader=ChoiceLoader([PrefixLoader({"default": built_in}), FunctionLoader(self.own), built_in]),
            bytecode_cache=_compiled(),
            autoescape=name.endswith(".html.j2"),
            finalize=escape,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= filters or {}
        try:
            return environment.get_template(name).render(say=self.say, **context)
        except (TemplateError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            where = f"{error.name}, line {error.lineno}" if isinstance(error, TemplateSyntaxError) else name
            raise CannotCheck(
                f"The template {where} failed: {error}",
                "If the repository overrides it, correct or delete that copy.",
            ) from None


class _Compiled(FileSystemBytecodeCache):
    """Compiling takes a quarter of `checks lint`. Jinja2 keeps the result in a private folder of the user's."""

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):  # a full disk, or a cleaner of temporary files, only costs the time
            super().dump_bytecode(bucket)


@cache
def _compiled() -> _Compiled | None:
    # Jinja2 notices a changed template. Constants are escaped as it compiles, so a change to our code counts too.
    stamp = max(path.stat().st_mtime_ns for path in Path(__file__).parent.glob("*.py"))
    with suppress(OSError, RuntimeError):
        return _Compiled(pattern=f"checks-{stamp}-%s")
    return None


def _built_in(name: str) -> str | None:
    return next((path.read_text(encoding="utf-8") for path in BUILT_IN.glob("*.*") if path.name == name), None)
