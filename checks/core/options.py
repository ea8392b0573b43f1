"""The command-line options that affect a run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from checks.core.shard import Shard


@dataclass(frozen=True)
class RunOptions:
    """Command-line options that select steps, suites, the interpreter and the device."""

    skip: Collection[str] = ()
    """The names of the steps that do not run (`--skip`)."""
    all_suites: bool = False
    """Run every suite, whatever the change touches (`--all`)."""
    suite_names: Sequence[str] = ()
    """Run only these suites (`--suite`)."""
    at_risk: bool | None = None
    """Run only the tests that the change puts at risk (`--at-risk` or `--whole`). None leaves it to the policy."""
    python: str | None = None
    """The project's interpreter (`--python`)."""
    device: str | None = None
    """The hardware that suites must run on (`--device`)."""
    pytest_args: Sequence[str] = ()
    """Further arguments for every suite (those after `--`)."""
    shard: Shard | None = None
    """Run only this part of each suite (`--shard`)."""
    store_durations: bool = False
    """Record how long each test file takes, by which shards are balanced (`--store-durations`)."""
    build_archive: Path | None = None
    """What `checks build` wrote, which replaces the build if the file exists (`--build-archive`)."""
    write_tests: bool = False
    """Search for the tests that are missing, and add them to the working tree (`--write-tests`)."""
    for_post: bool = False
    """This is one CI job of several, and the bot will merge and judge its report (`--for-post`)."""
