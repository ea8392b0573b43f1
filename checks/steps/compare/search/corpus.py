"""Keeps the programs that are worth varying, and chooses among them. It favours those that did something rare."""

import random
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from checks.standalone.paddock_checks_plugin.compare.feedback import FEATURES_PER_SITE
from checks.standalone.paddock_checks_plugin.compare.protocol import RESULT, Outcome
from checks.steps.compare.inputs.outline import Outline
from checks.steps.compare.program import Program
from checks.steps.compare.search.instrumentation import Site
from checks.steps.compare.search.versions import Trial

_CHANGED_SITE_WEIGHT = 4
_SHARE_OF_SEEDS = 0.4
_OVERHEAD_SECONDS = 0.001  # what making, sending and comparing any program costs


@dataclass(eq=False)
class Entry:
    program: Program
    outcome: Outcome
    """What the program did on the head, with the comparisons of both versions."""
    seconds: float
    """How long a variation of the program is expected to take. Hangs and false alarms raise this."""

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.program)

    @property
    def cost(self) -> tuple[bool, bool, float]:
        """Among the programs with some feature, the one with the lowest cost is kept."""
        size = len(self.program.source) * (self.seconds + _OVERHEAD_SECONDS)
        return not self.program.keeps_types, self.outcome.error is not None, size


class Corpus:
    def __init__(self, sites: Sequence[Site], keeps_every_seed: bool, generator: random.Random) -> None:
        """With `keeps_every_seed`, even a seed that reached no site may have been affected by the change."""
        self._sites = sites
        self._keeps_every_seed = keeps_every_seed
        self._random = generator
        self._favourite: Entry | None = None
        self._seeds: list[Entry] = []
        self._seed_weights: list[float] = []
        self._seeds_by_path: Counter[Hashable] = Counter()
        self._best_by_feature: dict[Hashable, Entry] = {}
        self._trials_by_feature: Counter[Hashable] = Counter()
        self.trials_since_new_feature = 0

    def __bool__(self) -> bool:
        return bool(self._seeds or self._best_by_feature)

    def may_be_affected(self, trial: Trial) -> bool:
        """Return whether the change can have made a difference to the program, and the program is usable."""
        if any(outcome and outcome.has_side_effect for outcome in (trial.base, trial.head)):
            return False
        return self._keeps_every_seed or any(outcome and outcome.features for outcome in (trial.base, trial.head))

    def favour(self, program: Program, outcome: Outcome) -> None:
        """Vary this program in half of all choices. It shows a difference, and a better example may be close to it."""
        self._favourite = Entry(program, outcome, outcome.seconds)

    def add(self, trial: Trial, is_seed: bool) -> bool:
        """Keep the program if it is a seed or does something new. Return whether it reached the changed code."""
        if trial.base is None or trial.head is None or not self.may_be_affected(trial):
            return False
        site_features = [*trial.head.features, *trial.base.features]
        only_on_base = [pair for pair in trial.base.comparisons if pair not in trial.head.comparisons]
        outcome = replace(trial.head, comparisons=trial.head.comparisons + only_on_base)
        entry = Entry(trial.program, outcome, max(trial.head.seconds, trial.base.seconds))
        features: list[Hashable] = [*site_features, trial.head.error and trial.head.error.type_name]
        features += [(name.startswith(RESULT), *classes[:1]) for name, classes in trial.head.classes.items()]
        is_new = any(feature not in self._trials_by_feature for feature in features)
        self.trials_since_new_feature = 0 if is_new else self.trials_since_new_feature + 1
        self._trials_by_feature.update(features)
        for feature in features:
            best = self._best_by_feature.get(feature)
            if best is None or entry.cost < best.cost:
                self._best_by_feature[feature] = entry
        if is_seed:
            self._add_seed(entry, site_features)
        return True

    def choose(self, count: int) -> list[Entry]:
        chosen = [self._favourite] * (count // 2) if self._favourite else []
        if self._seeds:
            seed_count = round((count - len(chosen)) * _SHARE_OF_SEEDS)
            chosen += self._random.choices(self._seeds, self._seed_weights, k=seed_count)
        features = list(self._best_by_feature)
        weights = [self._weight(feature) for feature in features]
        chosen_features = self._random.choices(features, weights, k=count - len(chosen))
        return chosen + [self._best_by_feature[feature] for feature in chosen_features]

    def _add_seed(self, entry: Entry, site_features: list[int]) -> None:
        """Seeds that take the same path as many others count for less."""
        path = entry.program.host.test, frozenset(feature // FEATURES_PER_SITE for feature in site_features)
        self._seeds_by_path[path] += 1
        weight = 1.0 if site_features else 0.1
        if any(map(self._is_on_changed_line, site_features)):
            weight *= _CHANGED_SITE_WEIGHT
        self._seeds.append(entry)
        self._seed_weights.append(weight / self._seeds_by_path[path] ** 0.5)

    def _weight(self, feature: Hashable) -> float:
        weight = _CHANGED_SITE_WEIGHT if self._is_on_changed_line(feature) else 1
        return float(weight / self._trials_by_feature[feature] ** 0.3)

    def _is_on_changed_line(self, feature: Hashable) -> bool:
        return isinstance(feature, int) and self._sites[feature // FEATURES_PER_SITE].is_changed
