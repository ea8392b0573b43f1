"""Plants faults in public projects, and compares the tests that we and pytest-testmon select with those that fail."""

import json
import random
import shutil
from dataclasses import dataclass
from statistics import mean

import pytest

from checks.core.hashing import short_hash
from checks.core.test_id import TestId
from checks.steps.mutants.mutations import mutations

pytestmark = pytest.mark.full
FAULTS = {"humanize": 70, "click": 80, "more-itertools": 40, "packaging": 10}  # a fault counts if a test fails


def test_selection_misses_no_failing_test(public):
    base_option = ("--base", public.fixes[0]["sha"])
    full_run = public.checks("run", "--all", "--for-post", *base_option, "--python", public.python)
    clean_outcomes = cached(public, "clean", lambda: public.by_hand("--assert=plain"))
    testmon = Testmon(public)

    our_score = Score(clean_outcomes)
    testmon_score = Score(clean_outcomes)
    for path, mutation in shuffled_faults(public, full_run["lines"]["flags"]["CPU"]):
        plant(public, path, mutation)
        fault = short_hash(path, mutation.line, mutation.after)
        failing = set(cached(public, f"failing-{fault}", lambda: newly_failing(public, clean_outcomes)))
        if not failing:
            continue
        planned = set(public.checks("plan", "--at-risk", *base_option).selected)
        tests = map(TestId, (*clean_outcomes, *failing))
        our_score.add({test for test in tests if test.function in planned or test.path in planned}, failing)
        testmon_score.add(set(cached(public, f"testmon-{fault}", testmon.selected)), failing)
        print("\nFAULT", path, mutation.line, len(failing), our_score.faults[-1], testmon_score.faults[-1], flush=True)
        if len(our_score.faults) == FAULTS[public.name]:
            break

    print(f"\nSELECTION {public.name}, {len(clean_outcomes)} tests: ours {our_score}; pytest-testmon {testmon_score}")
    assert len(our_score.faults) == FAULTS[public.name]
    assert [fault.missed for fault in our_score.faults if fault.missed] == []


def shuffled_faults(public, covered_files):
    """Return the path and the mutation of every fault that can be planted on a line that the tests run."""
    faults = []
    for path, file in sorted(covered_files.items()):
        faults += [(path, mutation) for mutation in mutations((public.path / path).read_text(), set(file["ran"]))]
    random.Random(0).shuffle(faults)
    return faults


def plant(public, path, mutation):
    public.check_out("HEAD")
    lines = (public.path / path).read_text().split("\n")
    lines[mutation.line - 1] = mutation.after
    (public.path / path).write_text("\n".join(lines))


def cached(public, name, compute):
    """Keep a result between runs of the study. This is only for results that do not depend on `checks`."""
    file = public.folder / f"{name}.json"
    if not file.exists():
        file.write_text(json.dumps(compute()))
    return json.loads(file.read_text())


def newly_failing(public, clean_outcomes):
    clean_seconds = sum(seconds for _, seconds in clean_outcomes.values())
    outcomes = public.by_hand("--assert=plain", seconds=int(2 * clean_seconds + 8)) or {}
    already_failing = {test for test, (outcome, _) in clean_outcomes.items() if outcome == "failed"}
    return [test for test, (outcome, _) in outcomes.items() if outcome == "failed" and test not in already_failing]


@dataclass
class FaultResult:
    share_of_tests: float
    share_of_time: float
    missed: list  # up to three tests that fail but were not selected


class Score:
    """How much one tool selected for each fault, and what it missed."""

    def __init__(self, clean_outcomes):
        self._seconds = {test: seconds for test, (_, seconds) in clean_outcomes.items()}
        self.faults = []

    def add(self, selected, failing):
        tests = selected & self._seconds.keys()
        share_of_tests = len(tests) / len(self._seconds)
        share_of_time = sum(self._seconds[test] for test in tests) / sum(self._seconds.values())
        missed = sorted(failing - selected)[:3]
        self.faults.append(FaultResult(round(share_of_tests, 4), round(share_of_time, 4), missed))

    def __str__(self):
        tests = mean(fault.share_of_tests for fault in self.faults)
        time = mean(fault.share_of_time for fault in self.faults)
        unsafe = sum(1 for fault in self.faults if fault.missed)
        return f"{tests:.1%} of tests, {time:.1%} of time, unsafe on {unsafe} of {len(self.faults)}"


class Testmon:
    __test__ = False

    def __init__(self, public):
        self._public = public
        self._data = public.folder / "testmon"
        if not (public.folder / "testmon.clean").exists():
            self._data.unlink(missing_ok=True)
            self._run()
            shutil.copy(self._data, public.folder / "testmon.clean")

    def selected(self):
        shutil.copy(self._public.folder / "testmon.clean", self._data)
        return list(self._run("--collect-only") or ())

    def _run(self, *args):
        options = ("-p", "testmon.pytest_testmon", "--testmon", "--testmon-forceselect", "--assert=plain")
        return self._public.by_hand(*options, *args, TESTMON_DATAFILE=str(self._data))
