"""Tries every mutant of some of this repository's folders, far faster than the `mutants` step could.

    python benchmarks/mutants.py RESULTS FOLDER... -- PYTEST_ARGUMENT...

The tests are collected once. Each mutant is put into the memory of a forked child, so a test's own child processes do
not see it. RESULTS is a folder of what is known so far: a later run goes on from there, and tries the survivors on
tests with new names. Delete it after editing a test.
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
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import psutil
import pytest
from _pytest.runner import runtestprotocol
from hypothesis import Phase, settings

from checks.steps.mutants.mutations import mutations

MOST_BYTES = 3 * 2**30
QUIET = ["-qq", "--tb=no", "--no-summary", "--disable-warnings", "-p", "no:cacheprovider"]
settings.register_profile("unshrunk", phases=[Phase.explicit, Phase.generate])
settings.load_profile("unshrunk")


class Journal(dict[str, Any]):
    """A dictionary that children can add to, and that outlasts the run."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self.read()

    def read(self) -> None:
        self.update(map(json.loads, self.path.read_text().splitlines()))

    def note(self, key: str, value: object) -> None:
        self[key] = value
        with self.path.open("a") as file:
            print(json.dumps([key, value]), file=file)


class Module:
    def __init__(self, path: Path) -> None:
        self.path, self.text = str(path), path.read_text()
        self.loaded = import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
        self.rows, self.code = self.text.split("\n"), self.compiled(self.text)
        self.statements = {}  # of each line within a function, by a name that edits elsewhere leave alone
        for function in (node for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.FunctionDef)):
            for node in (node for each in function.body for node in ast.walk(each) if isinstance(node, ast.stmt)):
                name = f"{path}:{function.name}:{self.rows[node.lineno - 1].strip()}"
                self.statements |= dict.fromkeys(range(node.lineno, node.end_lineno + 1), name)
        functions = (each for each in gc.get_objects() if type(each) is FunctionType)
        self.functions = [each for each in functions if each.__globals__ is vars(self.loaded)]

    def compiled(self, source: str | ast.Module) -> CodeType:
        return compile(source, self.loaded.__file__, "exec")

    def become(self, source: str | ast.Module) -> None:
        """Gives the functions, wherever they have been imported, the code of another version."""
        new = {(code.co_qualname, code.co_firstlineno): code for code in nested(self.compiled(source))}
        for function in self.functions:
            function.__code__ = new.get(
                (function.__code__.co_qualname, function.__code__.co_firstlineno), function.__code__
            )
        for value in vars(self.loaded).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()

    def report_to(self, reached: set[str]) -> None:
        """A call before each statement costs far less than tracing."""
        tree = ast.parse(self.text)
        for node in list(ast.walk(tree)):
            for field, block in ast.iter_fields(node):
                if isinstance(block, list) and block and isinstance(block[0], ast.stmt):
                    setattr(node, field, [each for statement in block for each in self._probed(statement)])
        self.loaded._reached = reached.add
        self.become(ast.fix_missing_locations(tree))

    def _probed(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        if name := self.statements.get(statement.lineno):
            yield ast.Expr(ast.Call(ast.Name("_reached", ast.Load()), [ast.Constant(name)], []))
        yield statement


def nested(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from (each, *nested(each))


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])


def in_child(work: Callable[[], str], seconds: float) -> str:
    """What `work` returns, or `hang` if it dies or outgrows its limits."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            os.write(writer, work().encode())
        finally:
            os._exit(0)
    os.close(writer)
    child, deadline = psutil.Process(pid), time.monotonic() + seconds
    while (
        child.status() != psutil.STATUS_ZOMBIE and child.memory_info().rss < MOST_BYTES and time.monotonic() < deadline
    ):
        time.sleep(0.01)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    os.set_blocking(reader, False)
    with os.fdopen(reader, "rb") as pipe:
        return (pipe.read() or b"hang").decode()


def passes(item: pytest.Item, following: pytest.Item | None = None) -> bool:
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=following))


def first_failure(items: list[pytest.Item], tests: Journal) -> str:
    for item, following in zip(items, [*items[1:], None], strict=True):
        signal.setitimer(signal.ITIMER_PROF, 3 * tests[item.nodeid]["seconds"] + 2)  # which ends the process
        if not passes(item, following):
            return item.nodeid
    return "survived"


class Afresh:
    """For a line that runs on import: everything of ours is imported again, with the mutant for one module."""

    def __init__(self, module: Module, source: str, chosen: list[str], tests: Journal) -> None:
        self.module, self.source, self.chosen, self.tests, self.fate = module, source, chosen, tests, "import"

    def run(self) -> str:
        module, plain = self.module, SourceFileLoader.get_code
        code = module.compiled(self.source)
        SourceFileLoader.get_code = lambda it, name: code if name == module.loaded.__name__ else plain(it, name)
        for name in [name for name in sys.modules if name.partition(".")[0] in ("checks", "engine", "tests")]:
            del sys.modules[name]
        files = dict.fromkeys(test.partition("::")[0] for test in self.chosen)
        pytest.main([*files, *QUIET, "--basetemp", tempfile.mkdtemp()], [self])
        return self.fate

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if not session.testsfailed:
            items = {item.nodeid: item for item in session.items}
            self.fate = first_failure([items[test] for test in self.chosen], self.tests)
        return True


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.deadline = options, time.monotonic() + options.stop_after
        options.results.mkdir(exist_ok=True)
        self.tests, self.fates = Journal(options.results / "tests"), Journal(options.results / "fates")
        self.counts = Counter()

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed:
            return None
        self.items = {item.nodeid: item for item in session.items}
        modules = [Module(path) for folder in self.options.folders for path in sorted(folder.rglob("*.py"))]
        gc.freeze()
        if self.items.keys() - self.tests.keys():
            in_child(lambda: self.measure(modules), 3600)
            self.tests.read()
        for module in modules:
            self.mutate(module)
        return True

    def measure(self, modules: list[Module]) -> str:
        """Each test's time, and the statements that it reaches. One that fails as it is can catch nothing."""
        items, reached = [item for test, item in self.items.items() if test not in self.tests], set()
        for module in modules:
            module.report_to(reached)
        for item, following in zip(items, [*items[1:], None], strict=True):
            if time.monotonic() > self.deadline:
                break
            reached.clear()
            start, sound = cpu_seconds(), passes(item, following)
            self.tests.note(item.nodeid, {"seconds": cpu_seconds() - start, "reached": [*reached] * sound, "ok": sound})
        return ""

    def mutate(self, module: Module) -> None:
        own, seen, controlled = set(module.statements.values()), Counter(), set()
        reach = {test: own.intersection(self.tests[test]["reached"]) for test in self.items if test in self.tests}
        catchers = Counter()
        for mutation in mutations(module.text, range(len(module.rows) + 1)):
            seen[text := f"{module.path}\n- {mutation.before.strip()}\n+ {mutation.after.strip()}"] += 1
            known = self.fates.get(key := f"{text}\n{seen[text]}", {"fate": "untried", "passed": []})
            statement = module.statements.get(mutation.line)
            fit = [test for test, reached in reach.items() if (statement in reached if statement else reached)]
            chosen = self.choose(fit if own else list(reach), reach, catchers, set(known["passed"]))
            if known["fate"] in ("untried", "survived") and chosen and time.monotonic() < self.deadline:
                if bool(statement) not in controlled:
                    controlled.add(bool(statement))
                    assert passes(self.items[chosen[0]]), chosen[0]  # this also warms what the children inherit
                    assert self.trial(module, module.text, chosen[:3], statement) == "survived", "unmutated code fails"
                rows = [*module.rows[: mutation.line - 1], mutation.after, *module.rows[mutation.line :]]
                fate = self.trial(module, "\n".join(rows), chosen, statement)
                known = {"fate": fate, "passed": known["passed"] + chosen if fate == "survived" else []}
                self.fates.note(key, known)
            catchers[known["fate"]] += 1
            fate = known["fate"] if known["fate"] in ("untried", "survived") else "caught"
            fate = "unreached" if fate == "untried" and not fit and own else fate
            self.counts[str(Path(module.path).parent), fate] += 1
            if fate != "caught":
                with (self.options.results / "left").open("a") as file:
                    print(f"{fate} {text.replace(module.path, f'{module.path}:{mutation.line}', 1)}", file=file)

    def choose(self, fit: list[str], reach: dict[str, set[str]], catchers: Counter[str], passed: set[str]) -> list[str]:
        """Within the allowance: those that caught its neighbours, then quick ones that take different paths."""
        alike, cost, chosen, left = Counter(), {}, [], self.options.allowance
        for test in sorted(fit, key=lambda test: self.tests[test]["seconds"]):
            alike[path := frozenset(reach[test])] += 1
            cost[test] = self.tests[test]["seconds"] * alike[path] / (1 + 10 * catchers[test])
        for test in sorted(cost, key=cost.get):
            if left > 0:
                chosen += [test] * (test not in passed)
                left -= self.tests[test]["seconds"]
        return chosen

    def trial(self, module: Module, source: str, chosen: list[str], statement: str | None) -> str:
        def work() -> str:
            if not statement:  # outside any function
                return Afresh(module, source, chosen, self.tests).run()
            module.become(source)
            return first_failure([self.items[test] for test in chosen], self.tests)

        return in_child(work, 5 * self.options.allowance + 15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--allowance", type=float, default=2, help="CPU seconds of tests for each mutant")
    parser.add_argument("--stop-after", type=float, default=float("inf"), help="seconds")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    study = Study(options := parser.parse_args(sys.argv[1:split]))
    (options.results / "left").write_text("")
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        code = pytest.main([*sys.argv[split + 1 :], *QUIET], [study])
    for (folder, fate), count in sorted(study.counts.items()):
        print(f"{folder:24}{fate:12}{count:5}")
    print(f"{cpu_seconds():.0f} CPU seconds. Those not caught are in {options.results / 'left'}.")
    sys.exit(code)


if __name__ == "__main__":
    main()
