"""The files through which `checks` and the pytest plugin talk to each other. Both sides import this module.

`checks` creates an empty *run folder* for each pytest process, and passes it as `--paddock-checks=FOLDER`. It is an
option and not an environment variable, so that a pytest which the tests start themselves reports nothing.

A *repository path* is relative to the top of the repository and has forward slashes. A *test ID* is a pytest node ID
whose file is a repository path, whereas pytest's own node IDs are relative to its rootdir.
"""

from __future__ import annotations

from dataclasses import dataclass
from json import dumps, loads  # imported by name, since tests may monkeypatch the `json` module
from pathlib import Path

CONFIG_FILE = "config.json"
"""The plugin's input, which is a `PluginConfig`."""
EVENTS_FILE = "events.jsonl"
"""The plugin appends lines as the run goes on. Each is a JSON list of events, and `Event` lists their kinds."""
STACKS_FILE = "stacks.txt"
"""The plugin writes the stack of every thread here when it receives SIGUSR2, which `checks` sends on a timeout."""
ACTIVITY_FILE_PREFIX = "activity."
"""In a traced run, each pytest process writes an `Activity` at its end, to a file with this prefix and its PID."""

# coverage.py labels each recorded line with the current *context*. The plugin sets the context to the ID of a test
# function while that test runs, to the path of a test file while pytest collects it, and otherwise to one of these.
IMPORT_CONTEXT = ""
"""The context of imports and of everything else outside a test. Any later test may depend on what ran in it."""
FIXTURE_CONTEXT_PREFIX = "fixture "
"""Followed by a fixture's name, this is the context of a fixture whose scope is wider than one test."""


@dataclass(frozen=True)
class PluginConfig:
    repository_top: str
    """The absolute path of the tree in which the tests run. It is the working tree or a copy of it."""
    suite_args: list[str]
    """The suite's own arguments for pytest, without those that `checks` adds."""

    # Which tests run.
    excluded_files: list[str]
    """The repository paths of the test files that do not run."""
    collects_excluded_files: bool
    only_tests: list[str]
    """If this is not empty, only these tests, test functions or files run."""
    deselected_tests: list[str]
    """The tests that do not run. This is ignored if there are `only_tests`."""
    use_given_order: bool
    """Whether tests run in the order of `only_tests` instead of pytest's order."""
    disable_xdist: bool
    """Whether to run in one process even if the project's settings ask pytest-xdist for workers."""

    # Coverage.
    is_traced: bool
    """Whether `checks` measures coverage in this run, in which case pytest-cov cannot run too."""
    context_variable: str | None
    """The environment variable that passes the coverage context to child processes. None turns contexts off."""
    records_opened_files: bool
    """Whether to note the files and folders that each test reads, which only the test history needs."""
    enforce_cov_fail_under: bool
    """Whether pytest-cov's threshold may fail this run."""

    # Detection of shadowed imports, in which the tests import another copy of a source file.
    watched_modules: dict[str, str | None]
    """The repository paths of the source files to watch, each with its module name if that is known."""
    original_top: str | None
    """The absolute path of the working tree, if the tests run in a copy of it."""
    child_environment: dict[str, str]
    """Environment variables that take effect only in the processes that the tests start."""

    fork_socket: int | None
    """If set, pytest only collects `only_tests`, and then serves each `ForkRequest` that arrives on this descriptor."""
    serves_programs: bool
    """Whether the requests on `fork_socket` are instead those of the `compare` step. See compare/protocol.py."""

    def write(self, run_folder: Path) -> None:
        (run_folder / CONFIG_FILE).write_text(dumps(vars(self)))

    @classmethod
    def read(cls, run_folder: Path) -> PluginConfig:
        return cls(**loads((run_folder / CONFIG_FILE).read_bytes()))


SERVER_READY = b"ready\n"
"""A fork server sends this when it has collected. It then answers each request with a line that holds an exit code."""


@dataclass(frozen=True)
class ForkRequest:
    """One experiment, for a fork server to run in a child process."""

    only_tests: list[str]
    """The tests, test functions or files to run."""
    fail_fast: bool
    """Whether to run them in the order given, and to stop at the first failure."""
    edited_files: dict[str, list[int]]
    """The repository path of each edited module, with the first lines of those functions whose code may be replaced."""
    child_environment: dict[str, str]
    """As in `PluginConfig`."""

    def encode(self) -> bytes:
        return dumps(vars(self)).encode() + b"\n"


class Event:
    """The values of the key `event` in the events file. Each comment lists the other keys of that event."""

    SESSION_START = "session_start"
    """`rootdir` is the absolute path of the folder to which the node IDs of later events are relative."""
    COLLECTED = "collected"
    """`count` is the number of tests that will run."""
    DESELECTED = "deselected"
    """`count` is the number of collected tests that `excluded_files` and `deselected_tests` removed."""
    TEST_START = "test_start"
    """The test `nodeid` is about to be set up."""
    TEST_FINISH = "test_finish"
    """The test `nodeid` has been torn down, and took `seconds` in all."""
    REPORT = "report"
    """One of pytest's reports, with its `nodeid`, `when` and `outcome`. An expected failure counts as passed.

    A skip also has a `message`. A failure has a `message`, a `traceback`, and `frames`, which are pairs of an absolute
    path and a line number, with the innermost frame last.
    """
    TESTS_ENDED = "tests_ended"
    """No further test will start. This event only delivers those that were waiting for another."""
    SESSION_FINISH = "session_finish"
    """pytest reached the end of its session. A run without this event crashed."""
    COV_THRESHOLD_IGNORED = "cov_threshold_ignored"
    """pytest-cov has a threshold, which this run does not enforce."""
    NEEDS_UNTRACED_RUN = "needs_untraced_run"
    """No test will run, because pytest-cov has a threshold to enforce and `is_traced` keeps it from measuring."""
    NEEDS_NEW_PROCESS = "needs_new_process"
    """No test will run, because a fork server cannot apply the edits to modules that it has already imported."""
    EXTENSION_MODULES = "extension_modules"
    """`files` has the absolute path of each extension module that was imported, by the module's name."""
    SHADOWED_IMPORT = "shadowed_import"
    """The tests imported `module` from `imported_file` instead of `expected_file`. Both paths are absolute."""


@dataclass(frozen=True)
class Activity:
    """What the tests of one pytest process did, other than the lines that coverage.py records."""

    collected: list[str]
    """The IDs of the collected test functions."""
    seconds: dict[str, float]
    """The duration of each test function that ran, summed over its parameters."""
    fixtures: dict[str, list[str]]
    """The names of the fixtures that each test function used."""
    opened: dict[str, list[str]]
    """The repository paths that each context opened. A folder that was listed has a path that ends with a slash."""
    untraceable: list[str]
    """The contexts that did something that cannot be followed, such as starting a program."""

    def write(self, path: Path) -> None:
        path.write_text(dumps(vars(self)))

    @classmethod
    def read(cls, path: Path) -> Activity:
        return cls(**loads(path.read_bytes()))
