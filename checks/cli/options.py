"""The options that commands share."""

import re
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Option

from checks.core.formats import Format as FormatName
from checks.core.messages import Lang

_LISTS = ("--suite", "--skip")


def _branch(name: str | None) -> str | None:
    """A branch is often given as a ref, which must not slip past the rules for its name."""
    return name and re.sub(r"^(refs/)?(heads/|remotes/[^/]+/|origin/|upstream/)", "", name.strip())


Base = Annotated[
    str | None, Option(metavar="REF", help="Compare with the merge base of this. Default: the target branch.")
]
Target = Annotated[
    str | None, Option(metavar="BRANCH", callback=_branch, help="The branch that the pull request goes to.")
]
BodyFile = Annotated[Path | None, Option(metavar="FILE", help="The description; - for standard input.")]
Python = Annotated[
    str | None, Option(metavar="PATH", help="The project's Python. Default: the active environment, or .venv.")
]
All = Annotated[bool, Option("--all", help="Every suite, whatever the change.")]
Suites = Annotated[list[str] | None, Option("--suite", metavar="NAME...", help="Only these suites.")]
AtRisk = Annotated[
    bool | None,
    Option(
        "--at-risk/--whole",
        help="Run only the tests that the change seems to put at risk, or whole suites. Default: by the policy.",
    ),
]
Format = Annotated[FormatName | None, Option("--format", help="Default: by the suffix of --output, or text.")]
Output = Annotated[Path | None, Option(metavar="FILE", help="Write the report here instead of to standard output.")]
Language = Annotated[Lang | None, Option("--lang", help="Default: the policy's, or English.")]
Pr = Annotated[int | None, Option("--pr", metavar="NUMBER", min=1, help="A pull request on GitHub.")]
Repo = Annotated[
    str | None, Option("--repo", metavar="OWNER/NAME", envvar="GITHUB_REPOSITORY", help="The repository on GitHub.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Print each write to GitHub instead of making it.")]


def spread(args: list[str]) -> list[str]:
    """Lets `--skip a b`, `--skip a,b` and `--skip=a,b` stand for `--skip a --skip b`."""
    words: list[str] = []
    listing = None
    parts = (arg.split("=", 1) if arg.partition("=")[0] in _LISTS else [arg] for arg in args)
    for arg in chain.from_iterable(parts):
        if arg.startswith("-"):
            listing = arg if arg in _LISTS else None
            words.append(arg)
        elif listing:
            for value in filter(None, arg.split(",")):
                words += [value] if words[-1] == listing else [listing, value]
        else:
            words.append(arg)
    return words
