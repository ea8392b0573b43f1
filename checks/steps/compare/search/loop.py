"""The main loop of the search: run the seeds, vary those that reach the changed code, and follow up each difference."""

import math
import time
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from checks.standalone.paddock_checks_plugin.compare.feedback import FEATURES_PER_SITE
from checks.standalone.paddock_checks_plugin.compare.protocol import Outcome, Task
from checks.steps.compare.host import Host
from checks.steps.compare.inputs.generator import InputGenerator
from checks.steps.compare.program import Program
from checks.steps.compare.results import MAX_DIFFERENCES
from checks.steps.compare.search.corpus import Corpus, Entry
from checks.steps.compare.search.difference import Difference, find_difference, line_of_earlier_error
from checks.steps.compare.search.instrumentation import Site
from checks.steps.compare.search.repetition import RepetitionCheck
from checks.steps.compare.search.shrinking import shrink
from checks.steps.compare.search.versions import Trial, VersionPair

_SEEDS_PER_ROUND = 80
_SEED_SECONDS = 0.5
_HOSTS_RECORDED_PER_ROUND = 8
_RECORDING_SECONDS = 0.4
_DIRECT_CALLS_PER_ROUND = 6
_ENTRIES_PER_ROUND = 10
_SECONDS_PER_ENTRY = 0.02
_MAX_VARIATIONS_PER_ENTRY = 16
_MIN_PROGRAM_SECONDS = 0.05
_INPUTS_FOR_A_BETTER_EXAMPLE = 1000
_INPUTS_FOR_A_MEANINGFUL_EXAMPLE = 5000
_SECONDS_FOR_SHRINKING = 4
_SECONDS_TO_FOLLOW_UP = 15  # a difference that is found just before the deadline may take this much longer
_MAX_IDLE_ROUNDS = 100  # the search ends early if it can think of no new program
MAX_TRIALS_WITHOUT_NEWS = 20_000  # or if this many programs in a row have done nothing new
_FALSE_ALARM_SECONDS = 0.2


@dataclass(frozen=True)
class SearchGoal:
    only_ordinary: bool
    """Whether a difference counts only if an ordinary caller could meet it."""
    new_names: Collection[str]
    """The names that only one of the versions defines."""


class Search:
    def __init__(
        self,
        pair: VersionPair,
        inputs: InputGenerator,
        corpus: Corpus,
        repetition: RepetitionCheck,
        sites: Sequence[Site],
        goal: SearchGoal,
    ) -> None:
        self._pair = pair
        self.inputs = inputs
        self._corpus = corpus
        self._repetition = repetition
        self._sites = sites
        self._goal = goal
        self._tried: set[tuple[str, str]] = set()
        self._pending_seeds: list[Program] = []
        self._unrecorded_hosts: list[Host] = []
        self._found: dict[Hashable, Difference] = {}
        self._input_limit = math.inf
        self.inputs_compared = 0
        """The number of programs that ran on both versions and reached the changed code."""

    def take_differences(self) -> list[Difference]:
        """Return and forget the best example of each cause, with the best first. Each has repeated in new processes."""
        found, self._found = self._found, {}
        return sorted(found.values(), key=lambda difference: (difference.weakness, len(difference.program.source)))

    def add_seeds(self, seeds: Sequence[Program], hosts_to_record: Sequence[Host] = ()) -> None:
        self._pending_seeds += seeds
        self._unrecorded_hosts += hosts_to_record

    def run(self, deadline: float) -> None:
        """Search until there is a good example, or until shortly after a poor one. Raise `TimeIsUp` if it hangs."""
        self._input_limit = math.inf
        self._pair.deadline = deadline + _SECONDS_TO_FOLLOW_UP
        idle_rounds = 0
        while not self._should_stop(deadline) and idle_rounds < _MAX_IDLE_ROUNDS:
            tried_before = len(self._tried)
            self._try_seeds()
            if not self._should_stop(deadline):
                self._try_variations()
            idle_rounds = idle_rounds + 1 if len(self._tried) == tried_before else 0

    def changed_sites(self, outcome: Outcome) -> list[Site]:
        """Return the sites that a program reached on changed lines, or if there are none, all that it reached."""
        sites = [self._sites[number] for number in sorted({item // FEATURES_PER_SITE for item in outcome.features})]
        return sorted([site for site in sites if site.is_changed] or sites, key=lambda site: site.line)

    def _should_stop(self, deadline: float) -> bool:
        has_stalled = self._corpus.trials_since_new_feature > MAX_TRIALS_WITHOUT_NEWS and not self._pending_seeds
        return has_stalled or time.monotonic() >= deadline or self.inputs_compared >= self._input_limit

    def _try_seeds(self) -> None:
        seeds = self._untried(self._record_calls() + self._pending_seeds[:_SEEDS_PER_ROUND])
        del self._pending_seeds[:_SEEDS_PER_ROUND]
        seeds.sort(key=lambda seed: seed.host.test)  # so that each host is set up once
        seed_trials = self._pair.run(seeds, [_SEED_SECONDS] * len(seeds))
        for trial in seed_trials:
            has_reached = self._add_to_corpus(trial, is_seed=True)
            if trial.head and not trial.head.error:
                self.inputs.learn_calls_from(trial.program)
            if has_reached:
                self.inputs.learn_texts_from(trial.program)

        count = _DIRECT_CALLS_PER_ROUND if self._corpus else _SEEDS_PER_ROUND
        calls = self._untried(self.inputs.seeds_from_signatures(count))
        call_trials = self._pair.run(calls, [2 * _MIN_PROGRAM_SECONDS] * len(calls))
        for trial in call_trials:
            self._add_to_corpus(trial, is_seed=False)
        self._follow_up([(trial, None) for trial in seed_trials + call_trials])

    def _record_calls(self) -> list[Program]:
        hosts = self._unrecorded_hosts[:_HOSTS_RECORDED_PER_ROUND]
        del self._unrecorded_hosts[:_HOSTS_RECORDED_PER_ROUND]
        names = sorted({site.function.rpartition(".")[2] for site in self._sites})
        tasks = [Task("record", host.test, names=names, seconds=_RECORDING_SECONDS) for host in hosts]
        seeds = []
        for host, calls in zip(hosts, self._pair.ask_head(tasks), strict=True):
            seeds += [Program.of(host, call) for call in calls or []]
        if hosts:
            self._pair.restart()  # the hosts have run on the head only, which may have filled its caches
        return seeds

    def _try_variations(self) -> None:
        programs: list[Program] = []
        parents: list[Entry] = []
        for entry in self._corpus.choose(_ENTRIES_PER_ROUND) if self._corpus else []:
            # A slow program gets fewer variations, and a very slow one is varied only now and then.
            share = _SECONDS_PER_ENTRY / max(entry.seconds, 1e-6) + self.inputs.random.random()
            count = min(_MAX_VARIATIONS_PER_ENTRY, int(share))
            varied = [self.inputs.vary(entry.outline, entry.outcome) for _ in range(count)]
            new_programs = self._untried([program for program in varied if program])
            programs += new_programs
            parents += [entry] * len(new_programs)
        limits = [_MIN_PROGRAM_SECONDS + 4 * parent.outcome.seconds for parent in parents]
        trials = self._pair.run(programs, limits)
        for trial, parent, limit in zip(trials, parents, limits, strict=True):
            seconds = max(outcome.seconds if outcome else 2 * limit for outcome in (trial.base, trial.head))
            parent.seconds += (seconds - parent.seconds) / _MAX_VARIATIONS_PER_ENTRY
            self._add_to_corpus(trial, is_seed=False)
        self._follow_up(list(zip(trials, parents, strict=True)))

    def _untried(self, programs: Sequence[Program]) -> list[Program]:
        untried = []
        for program in programs:
            # Without decorators and fixtures, a program does the same under every host of one file.
            depends_on_host = program.host.decorators or program.parameters or "self" in program.source
            key = (program.host.test if depends_on_host else program.host.test.path), program.source
            is_wanted = program.keeps_types or not self._goal.only_ordinary
            if key not in self._tried and is_wanted and program.tree:
                self._tried.add(key)
                untried.append(program)
        return untried

    def _add_to_corpus(self, trial: Trial, is_seed: bool) -> bool:
        has_reached = self._corpus.add(trial, is_seed)
        self.inputs_compared += has_reached
        return has_reached

    def _follow_up(self, trials: list[tuple[Trial, Entry | None]]) -> None:
        """Shrink and confirm the best difference of each cause, unless that cause has as good an example already."""
        cut_short: list[Program] = []
        for trial, _ in trials:
            line = line_of_earlier_error(trial)
            cut_short += filter(None, [trial.program.ending_at(line)] if line else [])
        trials += [(trial, None) for trial in self._pair.run(self._untried(cut_short))]

        candidates = []
        for trial, parent in trials:
            difference = find_difference(trial, self._goal.new_names)
            if difference and self._corpus.may_be_affected(trial) and self._is_wanted(difference):
                candidates.append((difference, parent))
        candidates.sort(key=lambda pair: (pair[0].weakness, len(pair[0].program.source)))
        followed_causes = set()
        for difference, parent in candidates:
            cause = self._cause(difference)
            if cause not in followed_causes and self._is_improvement(difference):
                followed_causes.add(cause)
                if not self._confirm(difference) and parent:
                    parent.seconds += _FALSE_ALARM_SECONDS

    def _is_wanted(self, difference: Difference) -> bool:
        if difference.kind == "crash" or self._goal.only_ordinary:
            return difference.is_ordinary and not difference.is_rounding
        return True

    def _is_improvement(self, difference: Difference) -> bool:
        """A poor example is of use only while there is no better one, whatever its cause."""
        known = self._found.get(self._cause(difference))
        if known and known.weakness <= difference.weakness:
            return False
        if not any(difference.weakness) or difference.kind == "crash":
            return len(self._found) < MAX_DIFFERENCES
        return all(difference.weakness < found.weakness for found in self._found.values() if found.kind != "crash")

    def _confirm(self, difference: Difference) -> bool:
        if not self._repetition.repeats_in(self._pair, difference):
            return False
        original = difference
        shrinking_deadline = time.monotonic() + _SECONDS_FOR_SHRINKING
        for smaller in shrink(original, self._find_differences, self.inputs):
            difference = smaller
            if time.monotonic() > shrinking_deadline:
                break
        for example in (difference, original)[: 1 + (difference is not original)]:
            if self._repetition.repeats_elsewhere(self._pair, example):
                self._keep(example)
                return True
        return False

    def _keep(self, difference: Difference) -> None:
        cause = self._cause(difference)
        if cause not in self._found or difference.weakness < self._found[cause].weakness:
            self._found[cause] = difference
        if difference.kind != "crash" and not difference.is_private and not difference.is_about_wrong_type:
            self._corpus.favour(difference.program, difference.head)
        if difference.kind != "crash" or self._goal.only_ordinary:
            further_inputs = _INPUTS_FOR_A_BETTER_EXAMPLE * any(difference.weakness)
            if difference.is_private or difference.is_about_wrong_type:
                further_inputs = _INPUTS_FOR_A_MEANINGFUL_EXAMPLE
            self._input_limit = min(self._input_limit, self.inputs_compared + further_inputs)

    def _find_differences(self, programs: Sequence[Program]) -> list[Difference | None]:
        trials = self._pair.run(programs, [_SEED_SECONDS] * len(programs))
        return [find_difference(trial, self._goal.new_names) for trial in trials]

    def _cause(self, difference: Difference) -> Hashable:
        """Differences have the same cause if they pass through the same changed functions, and both crash or not."""
        sites = self.changed_sites(difference.head) or self.changed_sites(difference.base)
        return frozenset(site.function for site in sites), difference.kind == "crash"
