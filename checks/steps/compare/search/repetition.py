"""Checks that a difference repeats: in new processes, with other hash seeds and random seeds, and on another date."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from itertools import count

from checks.core.test_id import TestId
from checks.steps.compare.search.difference import Difference, find_difference
from checks.steps.compare.search.versions import VersionPair

SEARCH_ENVIRONMENT = {"PYTHONHASHSEED": "1"}
_OTHER_ENVIRONMENT = {"PYTHONHASHSEED": "2", "TZ": "XXX-13", "LOGNAME": "another", "USER": "another"}
# Two items of a set come out in the same order for every second hash seed, so a change of order needs more of them.
_FURTHER_HASH_SEEDS = range(3, 8)
_CLOCK_SHIFTS_IN_HOURS = (24 * 500 + 5.3, 24 * 40 + 11.3, 24 * 201 + 17.3)  # other years, months, weekdays and hours
_RUNS_PER_PROCESS = 4

StartPair = Callable[[Sequence[TestId], Mapping[str, str]], VersionPair]


class RepetitionCheck:
    def __init__(self, start_pair: StartPair, hosts: Sequence[TestId], new_names: Collection[str]) -> None:
        self._start_pair = start_pair
        self._hosts = hosts
        self._new_names = new_names
        self._pairs: dict[tuple[str, str], VersionPair] = {}
        self._random_seeds = count(1)
        self._cleanup = ExitStack()

    def repeats_in(self, pair: VersionPair, difference: Difference, clock_shift: float = 0) -> bool:
        """Return whether both outcomes are the same in a new child of each server, whatever `random` returns."""
        pair.restart()
        # All runs but the first follow another in the same process, so a result that depends on earlier calls fails.
        random_seeds = [next(self._random_seeds) for _ in range(_RUNS_PER_PROCESS)]
        programs = [difference.program] * _RUNS_PER_PROCESS
        for trial in pair.run(programs, random_seeds=random_seeds, clock_shift=clock_shift):
            repeated = find_difference(trial, self._new_names)
            if repeated is None or repeated.fingerprint != difference.fingerprint:
                return False
        return True

    def repeats_elsewhere(self, search_pair: VersionPair, difference: Difference) -> bool:
        if not self._repeats_at_other_times(search_pair, difference):
            return False
        environments = [_OTHER_ENVIRONMENT]
        if sorted(difference.shown(difference.base)) == sorted(difference.shown(difference.head)):
            environments += [{"PYTHONHASHSEED": str(seed)} for seed in _FURTHER_HASH_SEEDS]
        for environment in environments:
            pair = self._pair_for(difference.program.host.test.path, environment)
            pair.deadline = search_pair.deadline
            if not self._repeats_at_other_times(pair, difference):
                return False
        return True

    def close(self) -> None:
        self._cleanup.close()

    def _repeats_at_other_times(self, pair: VersionPair, difference: Difference) -> bool:
        repeats = all(self.repeats_in(pair, difference, 3600 * hours) for hours in _CLOCK_SHIFTS_IN_HOURS)
        pair.restart()  # this puts the clock back
        return repeats

    def _pair_for(self, path: str, environment: Mapping[str, str]) -> VersionPair:
        """Servers are kept, because a project that gives one false alarm tends to give many."""
        key = path, environment["PYTHONHASHSEED"]
        if key not in self._pairs:
            self._pairs[key] = self._start_pair([host for host in self._hosts if host.path == path], environment)
            self._cleanup.callback(self._pairs[key].close)
        return self._pairs[key]
