"""Checks that a difference repeats: in new processes, with other hash seeds and random seeds, and on another date."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack

from checks.core.test_id import TestId
from checks.steps.compare.search.difference import Difference, find_difference
from checks.steps.compare.search.versions import VersionPair

SEARCH_ENVIRONMENT = {"PYTHONHASHSEED": "1"}
_OTHER_ENVIRONMENT = {"PYTHONHASHSEED": "2", "TZ": "XXX-13"}  # thirteen hours ahead of UTC
# Two items of a set come out in the same order for every second hash seed, so a change of order needs more of them.
_FURTHER_HASH_SEEDS = range(3, 8)
_CLOCK_SHIFT_SECONDS = 500 * 86400 + 5 * 3600 + 1234.5
_RANDOM_SEEDS = range(1, 9)

StartPair = Callable[[Sequence[TestId], Mapping[str, str]], VersionPair]


class RepetitionCheck:
    def __init__(self, start_pair: StartPair, hosts: Sequence[TestId], new_names: Collection[str]) -> None:
        self._start_pair = start_pair
        self._hosts = hosts
        self._new_names = new_names
        self._pairs: dict[tuple[str, str], VersionPair] = {}
        self._cleanup = ExitStack()

    def repeats_in(self, pair: VersionPair, difference: Difference, clock_shift: float = 0) -> bool:
        """Return whether both outcomes are the same in a new child of each server, whatever `random` returns."""
        pair.restart()
        if not self._has_same_outcomes(pair, difference, _RANDOM_SEEDS[:1], clock_shift):
            return False
        # These runs follow another in the same process, so a result that depends on earlier calls fails here.
        return self._has_same_outcomes(pair, difference, _RANDOM_SEEDS[1:], clock_shift)

    def repeats_elsewhere(self, difference: Difference, deadline: float) -> bool:
        environments = [_OTHER_ENVIRONMENT]
        if sorted(difference.shown(difference.base)) == sorted(difference.shown(difference.head)):
            environments += [{"PYTHONHASHSEED": str(seed)} for seed in _FURTHER_HASH_SEEDS]
        for environment in environments:
            pair = self._pair_for(difference.program.host.test.path, environment)
            pair.deadline = deadline
            if not self.repeats_in(pair, difference, _CLOCK_SHIFT_SECONDS):
                return False
        return True

    def close(self) -> None:
        self._cleanup.close()

    def _has_same_outcomes(
        self, pair: VersionPair, difference: Difference, random_seeds: Sequence[int], clock_shift: float
    ) -> bool:
        programs = [difference.program] * len(random_seeds)
        for trial in pair.run(programs, random_seeds=random_seeds, clock_shift=clock_shift):
            repeated = find_difference(trial, self._new_names)
            if repeated is None or repeated.fingerprint != difference.fingerprint:
                return False
        return True

    def _pair_for(self, path: str, environment: Mapping[str, str]) -> VersionPair:
        """Servers are kept, because a project that gives one false alarm tends to give many."""
        key = path, environment["PYTHONHASHSEED"]
        if key not in self._pairs:
            self._pairs[key] = self._start_pair([host for host in self._hosts if host.path == path], environment)
            self._cleanup.callback(self._pairs[key].close)
        return self._pairs[key]
