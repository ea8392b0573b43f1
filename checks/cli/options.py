"""The command-line options that several subcommands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

from checks.core.formats import Format as FormatName
from checks.core.messages import Lang

_LIST_OPTIONS = ("--suite", "--skip")
# This matches the prefix of `refs/heads/main`, `refs/remotes/fork/main` and `origin/main`.
_REF_PREFIX = re.compile(r"^(refs/)?(heads/|remotes/[^/]+/|origin/|upstream/)")


def _plain_branch_name(name: str | None) -> str | None:
    """Strip a ref's prefix, so that `origin/release/2.0` is still recognised as a release branch."""
    return _REF_PREFIX.sub("", name.strip()) if name else name


Base = Annotated[
    str | None,
    Option(metavar="REF", help="Check the changes made since this branch or commit. Default: the target branch."),
]
Target = Annotated[
    str | None,
    Option(metavar="BRANCH", callback=_plain_branch_name, help="The branch that the pull request will be merged into."),
]
BodyFile = Annotated[
    Path | None, Option(metavar="FILE", help="A file with the pull request's description, or - for standard input.")
]
Python = Annotated[
    str | None,
    Option(metavar="PATH", help="The Python that runs the tests. Default: the active environment, or .venv."),
]
All = Annotated[bool, Option("--all", help="Select every suite, whatever the change touches.")]
Suites = Annotated[list[str] | None, Option("--suite", metavar="NAME...", help="Select only these suites.")]
AtRisk = Annotated[
    bool | None,
    Option(
        "--at-risk/--whole",
        help="Run only the tests that the change seems to affect, or whole suites. Default: the policy's `select`.",
    ),
]
Format = Annotated[
    FormatName | None, Option("--format", help="The report's format. Default: from the suffix of --output, or text.")
]
Output = Annotated[
    Path | None, Option(metavar="FILE", help="Write the report to this file instead of standard output.")
]
Language = Annotated[Lang | None, Option("--lang", help="The report's language. Default: the policy's, or English.")]
Pr = Annotated[int | None, Option("--pr", metavar="NUMBER", min=1, help="The number of a pull request on GitHub.")]
Repo = Annotated[
    str | None, Option("--repo", metavar="OWNER/NAME", envvar="GITHUB_REPOSITORY", help="The repository on GitHub.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Print each write to GitHub instead of making it.")]


def expand_list_options(arguments: list[str]) -> list[str]:
    """Rewrite `--skip a b`, `--skip a,b` and `--skip=a,b` as `--skip a --skip b`, the only form that Typer reads."""
    if "--" in arguments:  # what follows is for pytest
        end = arguments.index("--")
        return expand_list_options(arguments[:end]) + arguments[end:]
    words = []
    for argument in arguments:
        option, equals_sign, value = argument.partition("=")
        words += [option, value] if equals_sign and option in _LIST_OPTIONS else [argument]

    expanded: list[str] = []
    current_list_option = None
    for word in words:
        if word.startswith("-"):
            current_list_option = word if word in _LIST_OPTIONS else None
            expanded.append(word)
        elif current_list_option is None:
            expanded.append(word)
        else:
            for value in filter(None, word.split(",")):
                if expanded[-1] != current_list_option:
                    expanded.append(current_list_option)
                expanded.append(value)
    return expanded
