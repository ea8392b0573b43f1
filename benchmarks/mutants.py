"""Tests every mutant of some of this repository's folders, far faster than the `mutants` step could.

    python benchmarks/mutants.py RESULTS FOLDER... -- PYTEST_ARGUMENT...

The tests are collected once. Each mutant exists only in the memory of a forked child, so a process that a test starts
does not see it. RESULTS is a folder that keeps the results so far: a later run continues from there, and tries the
survivors on tests with new names. Delete the folder after editing a test.
"""

import argparse
import ast
import gc
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from itertools import zip_longest
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import psutil
import pytest
from _pytest.runner import runtestprotocol
from hypothesis import Phase, settings

from checks.core.test_id import TestId
from checks.steps.mutants.mutations import Mutation, mutations

MAX_CHILD_MEMORY_BYTES = 3 * 2**30
MAX_MEASURING_SECONDS = 3600
NUM_CONTROL_TESTS = 3  # this many tests are run on the unmutated code, to check the method itself
CATCH_BONUS = 10  # how strongly a test is preferred for each mutant of the same module that it has caught
QUIET_PYTEST = ["-qq", "--tb=no", "--no-summary", "--disable-warnings", "-p", "no:cacheprovider"]
OWN_PACKAGES = ("checks", "engine", "tests")

# A mutant's result is one of these two, or else what caught it: a test's ID, `hang` or `import`.
UNTRIED = "untried"
SURVIVED = "survived"

# Hypothesis would spend a long time shrinking the example that catches a mutant.
settings.register_profile("no-shrinking", phases=[Phase.explicit, Phase.generate])
settings.load_profile("no-shrinking")


class Journal(dict[str, Any]):
    """A dictionary that is kept in an append-only file, so that forked children and later runs can add to it."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self.reload()

    def reload(self) -> None:
        for line in self.path.read_text().splitlines():
            key, value = json.loads(line)
            self[key] = value

    def record(self, key: str, value: object) -> None:
        self[key] = value
        with self.path.open("a") as file:
            print(json.dumps([key, value]), file=file)


class LoadedModule:
    """An imported module whose functions can be given other code while the process runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = path.read_text()
        self.lines = self.source.split("\n")
        self.module = import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
        self.statement_keys = self._find_statement_keys()
        namespace = vars(self.module)
        self.functions = [obj for obj in gc.get_objects() if type(obj) is FunctionType and obj.__globals__ is namespace]

    def _find_statement_keys(self) -> dict[int, str]:
        """Return, for each line in a function, a key for its statement that edits elsewhere do not change."""
        keys = {}
        for function in ast.walk(ast.parse(self.source)):
            if not isinstance(function, ast.FunctionDef):
                continue
            for node in ast.walk(function):
                if isinstance(node, ast.stmt) and node is not function:
                    key = f"{self.path}:{function.name}:{self.lines[node.lineno - 1].strip()}"
                    keys.update(dict.fromkeys(range(node.lineno, node.end_lineno + 1), key))
        return keys

    def mutated_source(self, mutation: Mutation) -> str:
        lines = list(self.lines)
        lines[mutation.line - 1] = mutation.after
        return "\n".join(lines)

    def compile(self, source: str | ast.Module) -> CodeType:
        return compile(source, self.module.__file__, "exec")

    def replace_code(self, source: str | ast.Module) -> None:
        """Give the module's functions the code of another version. This reaches every place that imported them."""
        new_code = {(code.co_qualname, code.co_firstlineno): code for code in nested_code(self.compile(source))}
        for function in self.functions:
            old = function.__code__
            function.__code__ = new_code.get((old.co_qualname, old.co_firstlineno), old)
        for value in vars(self.module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()

    def record_statements_in(self, executed: set[str]) -> None:
        """Insert a call before each statement that adds its key to `executed`. This costs far less than tracing."""
        tree = ast.parse(self.source)
        for node in list(ast.walk(tree)):
            for field, value in ast.iter_fields(node):
                if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                    setattr(node, field, list(self._with_recording_calls(value)))
        self.module._record_statement = executed.add
        self.replace_code(ast.fix_missing_locations(tree))

    def _with_recording_calls(self, block: list[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in block:
            key = self.statement_keys.get(statement.lineno)
            if key:
                yield ast.Expr(ast.Call(ast.Name("_record_statement", ast.Load()), [ast.Constant(key)], []))
            yield statement


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def run_in_child(work: Callable[[], str], timeout: float) -> str:
    """Return what `work` returns in a forked child, or `hang` if the child dies or exceeds its time or memory."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            os.write(writer, work().encode())
        finally:
            os._exit(0)
    os.close(writer)

    child = psutil.Process(pid)
    deadline = time.monotonic() + timeout
    while child.status() != psutil.STATUS_ZOMBIE:
        if child.memory_info().rss >= MAX_CHILD_MEMORY_BYTES or time.monotonic() >= deadline:
            break
        time.sleep(0.01)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    os.set_blocking(reader, False)
    with os.fdopen(reader, "rb") as pipe:
        return (pipe.read() or b"hang").decode()


def passes(item: pytest.Item, next_item: pytest.Item | None = None) -> bool:
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=next_item))


def first_failure(items: list[pytest.Item], measurements: Journal) -> str:
    """Return the ID of the first test that fails, or `SURVIVED`."""
    for item, next_item in zip_longest(items, items[1:]):
        # The timer's signal ends the process if the test takes much more CPU time than it normally does.
        signal.setitimer(signal.ITIMER_PROF, 3 * measurements[item.nodeid]["seconds"] + 2)
        if not passes(item, next_item):
            return item.nodeid
    return SURVIVED


class ReimportRun:
    """A pytest plugin that tests a mutant of a line outside any function, by importing the whole project again."""

    def __init__(self, tests: list[str], measurements: Journal) -> None:
        self.tests = tests
        self.measurements = measurements
        self.result = "import"  # it stays so if the mutant makes collection fail

    def run(self, module: LoadedModule, source: str) -> str:
        mutated_code = module.compile(source)
        original_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            return mutated_code if name == module.module.__name__ else original_get_code(loader, name)

        SourceFileLoader.get_code = get_code
        for name in list(sys.modules):
            if name.partition(".")[0] in OWN_PACKAGES:
                del sys.modules[name]
        test_files = dict.fromkeys(TestId(test).path for test in self.tests)
        pytest.main([*test_files, *QUIET_PYTEST, "--basetemp", tempfile.mkdtemp()], plugins=[self])
        return self.result

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if not session.testsfailed:
            items = {item.nodeid: item for item in session.items}
            self.result = first_failure([items[test] for test in self.tests], self.measurements)
        return True


class MutationStudy:
    """A pytest plugin that replaces the normal run: it measures each test once, and then tests every mutant."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.deadline = time.monotonic() + options.stop_after
        options.results.mkdir(exist_ok=True)
        self.measurements = Journal(options.results / "tests")
        self.results = Journal(options.results / "mutants")
        self.uncaught_file = options.results / "uncaught"
        self.uncaught_file.write_text("")
        self.items: dict[str, pytest.Item] = {}
        self.counts: Counter[tuple[str, str]] = Counter()  # by folder and status

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed:
            return None
        self.items = {item.nodeid: item for item in session.items}
        modules = []
        for folder in self.options.folders:
            modules += [LoadedModule(path) for path in sorted(folder.rglob("*.py"))]
        gc.freeze()  # so that the forked children do not copy memory when they collect garbage
        if self.items.keys() - self.measurements.keys():
            run_in_child(lambda: self.measure_tests(modules), MAX_MEASURING_SECONDS)
            self.measurements.reload()
        for module in modules:
            self.test_mutants_of(module)
        return True

    def measure_tests(self, modules: list[LoadedModule]) -> str:
        """Record the CPU time of each new test, and the statements that it runs."""
        executed: set[str] = set()
        for module in modules:
            module.record_statements_in(executed)
        items = [item for test, item in self.items.items() if test not in self.measurements]
        for item, next_item in zip_longest(items, items[1:]):
            if time.monotonic() > self.deadline:
                break
            executed.clear()
            start = cpu_seconds()
            passed = passes(item, next_item)
            statements = list(executed) if passed else []  # a test that fails anyway cannot catch a mutant
            self.measurements.record(item.nodeid, {"seconds": cpu_seconds() - start, "statements": statements})
        return ""

    def test_mutants_of(self, module: LoadedModule) -> None:
        module_statements = set(module.statement_keys.values())
        statements_by_test = {}
        for test in self.items:
            if test in self.measurements:
                statements_by_test[test] = module_statements.intersection(self.measurements[test]["statements"])

        occurrences: Counter[str] = Counter()
        catches_by_test: Counter[str] = Counter()
        methods_checked = set()
        for mutation in mutations(module.source, range(len(module.lines) + 1)):
            # The key has no line number, so that a result outlasts edits elsewhere in the file.
            diff = f"- {mutation.before.strip()}\n+ {mutation.after.strip()}"
            occurrences[diff] += 1
            key = f"{module.path}\n{diff}\n{occurrences[diff]}"
            earlier = self.results.get(key, {"result": UNTRIED, "passed": []})
            result = earlier["result"]

            statement = module.statement_keys.get(mutation.line)
            in_function = statement is not None
            if in_function:
                candidates = {test: run for test, run in statements_by_test.items() if statement in run}
            else:  # the line runs on import, so any test that uses the module may depend on it
                candidates = {test: run for test, run in statements_by_test.items() if run or not module_statements}
            tests = [test for test in self.choose_tests(candidates, catches_by_test) if test not in earlier["passed"]]

            if result in (UNTRIED, SURVIVED) and tests and time.monotonic() < self.deadline:
                if in_function not in methods_checked:
                    methods_checked.add(in_function)
                    self.check_unmutated_code(module, tests, in_function)
                result = self.run_tests(module, module.mutated_source(mutation), tests, in_function)
                passed = earlier["passed"] + tests if result == SURVIVED else []
                self.results.record(key, {"result": result, "passed": passed})
            catches_by_test[result] += 1

            status = result if result in (UNTRIED, SURVIVED) else "caught"
            if status == UNTRIED and module_statements and not candidates:
                status = "unreached"
            self.counts[str(module.path.parent), status] += 1
            if status != "caught":
                with self.uncaught_file.open("a") as file:
                    print(f"{status} {module.path}:{mutation.line}\n{diff}", file=file)

    def choose_tests(self, statements_by_test: dict[str, set[str]], catches_by_test: Counter[str]) -> list[str]:
        """Return the tests that fit in one mutant's allowance of time, starting with the most promising.

        Those are the tests that caught other mutants of the module, and then quick tests that run different statements.
        """
        seconds = {test: self.measurements[test]["seconds"] for test in statements_by_test}
        num_similar_tests: Counter[frozenset[str]] = Counter()
        costs = {}
        for test in sorted(seconds, key=seconds.get):
            statements = frozenset(statements_by_test[test])
            num_similar_tests[statements] += 1
            costs[test] = seconds[test] * num_similar_tests[statements] / (1 + CATCH_BONUS * catches_by_test[test])

        chosen = []
        seconds_left = self.options.allowance
        for test in sorted(costs, key=costs.get):
            if seconds_left <= 0:
                break
            chosen.append(test)
            seconds_left -= seconds[test]
        return chosen

    def check_unmutated_code(self, module: LoadedModule, tests: list[str], in_function: bool) -> None:
        """Stop if the way in which the code is replaced makes tests fail, as every mutant would then seem caught."""
        assert passes(self.items[tests[0]]), tests[0]  # this also warms the caches that the children inherit
        result = self.run_tests(module, module.source, tests[:NUM_CONTROL_TESTS], in_function)
        assert result == SURVIVED, f"The unmutated code of {module.path} fails: {result}"

    def run_tests(self, module: LoadedModule, source: str, tests: list[str], in_function: bool) -> str:
        """Run tests in a child in which the module has `source`, and return the mutant's result."""

        def work() -> str:
            if not in_function:
                return ReimportRun(tests, self.measurements).run(module, source)
            module.replace_code(source)
            return first_failure([self.items[test] for test in tests], self.measurements)

        # The CPU timer of each test normally ends a hang. This generous limit is for a test that waits instead.
        return run_in_child(work, timeout=5 * self.options.allowance + 15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the folder that keeps the results")
    parser.add_argument("folders", type=Path, nargs="+", help="the source folders to mutate")
    parser.add_argument("--allowance", type=float, default=2, help="CPU seconds of tests for each mutant")
    parser.add_argument("--stop-after", type=float, default=float("inf"), help="seconds after which no test starts")
    separator = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    study = MutationStudy(parser.parse_args(sys.argv[1:separator]))

    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder  # killed children cannot remove their own temporary files
        exit_code = pytest.main([*sys.argv[separator + 1 :], *QUIET_PYTEST], plugins=[study])
    for (folder, status), count in sorted(study.counts.items()):
        print(f"{folder:24}{status:12}{count:5}")
    print(f"{cpu_seconds():.0f} CPU seconds. The mutants that were not caught are listed in {study.uncaught_file}.")
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
