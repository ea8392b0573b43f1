"""Planted faults: which tests we and pytest-testmon select, against those that fail in a whole run."""

import json
import random
import shutil
from statistics import mean

import pytest

from checks.core.hashing import short_hash
from checks.core.test_id import TestId
from checks.steps.mutants.mutations import mutations

pytestmark = pytest.mark.full
FAULTS = {"humanize": 70, "click": 80, "more-itertools": 40, "packaging": 10}  # a fault counts if a test fails


def test_selection_misses_no_failing_test(public):
    options = ("--base", public.fixes[0]["sha"], "--python", public.python)
    lines = public.checks("run", "--all", "--for-post", *options)["lines"]["flags"]["CPU"]
    clean = remembered(public, "clean", lambda: public.by_hand("--assert=plain"))
    testmon = Testmon(public)
    faults = [
        (path, mutation)
        for path, file in sorted(lines.items())
        for mutation in mutations((public.path / path).read_text(), set(file["ran"]))
    ]
    random.Random(0).shuffle(faults)
    ours, theirs = Score(clean), Score(clean)
    for path, mutation in faults:
        public.check_out("HEAD")
        rows = (public.path / path).read_text().split("\n")
        rows[mutation.line - 1] = mutation.after
        (public.path / path).write_text("\n".join(rows))
        fault = short_hash(path, mutation.line, mutation.after)
        if failing := set(remembered(public, f"failing-{fault}", lambda: newly_failing(public, clean))):
            chosen = set(public.checks("plan", "--at-risk", *options[:2]).selected)
            ours.add(
                {test for test in (*clean, *failing) if {TestId(test).function, TestId(test).path} & chosen}, failing
            )
            theirs.add(set(remembered(public, f"testmon-{fault}", testmon.selected)), failing)
            print("\nFAULT", path, mutation.line, len(failing), ours.rows[-1], theirs.rows[-1], flush=True)
        if len(ours.rows) == FAULTS[public.name]:
            break
    print(f"\nSELECTION {public.name}, {len(clean)} tests: ours {ours}; pytest-testmon {theirs}")
    assert (len(ours.rows), [missed for *_, missed in ours.rows if missed]) == (FAULTS[public.name], [])


def remembered(public, name, work_out):
    """For what does not depend on `checks`."""
    if not (file := public.folder / f"{name}.json").exists():
        file.write_text(json.dumps(work_out()))
    return json.loads(file.read_text())


def newly_failing(public, clean):
    outcomes = public.by_hand("--assert=plain", seconds=int(2 * sum(time for _, time in clean.values()) + 8)) or {}
    return [test for test, (outcome, _) in outcomes.items() if outcome == "failed" != clean.get(test, [""])[0]]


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
