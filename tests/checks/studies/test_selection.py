"""Planted faults: which tests we and pytest-testmon select, against those that fail in a whole run."""

import random
import shutil
from statistics import mean

import pytest

from checks.model.reach import file_of, function_of
from checks.rules.mutations import mutations

pytestmark = pytest.mark.full
FAULTS = {"humanize": 70, "click": 60, "more-itertools": 40, "packaging": 30}  # a fault counts if a test fails


def test_selection_misses_no_failing_test(public):
    public.install("pytest-testmon")
    options = ("--base", public.fixes[0]["sha"], "--python", public.python)
    lines = public.checks("run", "--all", "--for-post", *options)["lines"]["flags"]["CPU"]
    clean = public.by_hand()
    testmon = Testmon(public)
    faults = [
        (path, mutation)
        for path, file in sorted(lines.items())
        for mutation in mutations((public.path / path).read_text(), set(file["ran"]))
    ]
    random.Random(0).shuffle(faults)
    ours, theirs, seconds = Score(clean), Score(clean), sum(time for _, time in clean.values())
    for path, mutation in faults:
        public.check_out("HEAD")
        rows = (public.path / path).read_text().split("\n")
        rows[mutation.line - 1] = mutation.after
        (public.path / path).write_text("\n".join(rows))
        outcomes = public.by_hand(seconds=int(3 * seconds + 20)) or {}
        failing = {test for test, (outcome, _) in outcomes.items() if outcome == "failed" != clean.get(test, [""])[0]}
        if failing:
            chosen = set(public.checks("plan", *options[:2]).selected)
            ours.add({test for test in (*clean, *failing) if {function_of(test), file_of(test)} & chosen}, failing)
            theirs.add(testmon.selected(), failing)
            print("\nFAULT", path, mutation.line, len(failing), ours.rows[-1], theirs.rows[-1], flush=True)
        if len(ours.rows) == FAULTS[public.name]:
            break
    print(f"\nSELECTION {public.name}, {len(clean)} tests: ours {ours}; pytest-testmon {theirs}")
    assert (len(ours.rows), [missed for *_, missed in ours.rows if missed]) == (FAULTS[public.name], [])


class Score:
    def __init__(self, clean):
        self._seconds, self.rows = {test: time for test, (_, time) in clean.items()}, []

    def add(self, selected, failing):
        seconds, tests = self._seconds, selected & self._seconds.keys()
        shares = len(tests) / len(seconds), sum(map(seconds.get, tests)) / sum(seconds.values())
        self.rows.append((*(round(share, 4) for share in shares), sorted(failing - selected)[:3]))

    def __str__(self):
        tests, time, missed = zip(*self.rows, strict=True)
        return (
            f"{mean(tests):.1%} of tests, {mean(time):.1%} of time, unsafe on {sum(map(bool, missed))} of {len(tests)}"
        )


class Testmon:
    __test__ = False

    def __init__(self, public):
        self._public, self._data = public, public.folder / "testmon"
        self._run()
        shutil.copy(self._data, public.folder / "testmon.clean")

    def selected(self):
        shutil.copy(self._public.folder / "testmon.clean", self._data)
        return set(self._run("--collect-only") or ())

    def _run(self, *args):
        options = ("-p", "testmon.pytest_testmon", "--testmon", "--testmon-forceselect")
        return self._public.by_hand(*options, *args, TESTMON_DATAFILE=str(self._data))
