"""Sets up one search: instruments both versions, starts their servers, and gathers the seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from checks.context import RunContext
from checks.core.test_id import TestId
from checks.python.syntax import parse_module
from checks.runner.variants import VariantRunner
from checks.standalone.paddock_checks_plugin.compare.protocol import HostDescription, Task
from checks.steps.compare.changed_code import ChangedCode
from checks.steps.compare.host import Host, read_host
from checks.steps.compare.host_choice import PLACEHOLDER_SOURCE, HostChoice
from checks.steps.compare.inputs.generator import InputGenerator
from checks.steps.compare.search.client import ServerFailed
from checks.steps.compare.search.corpus import Corpus
from checks.steps.compare.search.instrumentation import Site, instrument
from checks.steps.compare.search.loop import Search, SearchGoal
from checks.steps.compare.search.repetition import SEARCH_ENVIRONMENT, RepetitionCheck
from checks.steps.compare.search.versions import Version, VersionPair


@dataclass(frozen=True)
class SearchSetup:
    context: RunContext
    code: ChangedCode
    choice: HostChoice
    goal: SearchGoal
    base_runner: VariantRunner
    head_runner: VariantRunner
    imports: dict[str, str]
    """The import statement for each name that programs may use. The search adds to it."""


@contextmanager
def open_search(setup: SearchSetup, deadline: float) -> Iterator[Search]:
    """Yield a search that is ready to run. Raise `TimeIsUp` or `ServerFailed` if the hosts cannot be collected."""
    code, choice = setup.code, setup.choice
    sites: list[Site] = []
    placeholder = {choice.placeholder_path: PLACEHOLDER_SOURCE.encode()} if choice.placeholder_path else {}
    head_edits = {module.path: instrument(module, sites) for module in code.head} | placeholder
    base_edits = {**code.base_edits, **{module.path: instrument(module, sites) for module in code.base}, **placeholder}
    versions = Version(setup.base_runner, base_edits), Version(setup.head_runner, head_edits)
    for version in versions:
        version.runner.scratch.private_environment()
        version.runner.scratch.reset(version.edits)

    def start_pair(tests: Sequence[TestId], environment: Mapping[str, str]) -> VersionPair:
        return VersionPair(versions, choice.invocation, tests, setup.imports, environment)

    def source_of(path: str) -> str:
        return PLACEHOLDER_SOURCE if path in placeholder else setup.context.project.source(path)

    with ExitStack() as stack:
        pair = stack.enter_context(closing(start_pair(choice.tests, SEARCH_ENVIRONMENT)))
        pair.deadline = deadline
        try:
            hosts = _read_hosts(pair, choice.tests, source_of)
        finally:
            setup.context.cache.write("logs/compare/pytest.log", pair.head_log())
        host_by_path = {host.test.path: host for host in hosts}
        trees = {path: tree for path in host_by_path if (tree := parse_module(source_of(path)))}
        inputs = InputGenerator(setup.context, code, hosts, trees)
        tasks = [Task("spell", host.test, names=inputs.names_to_spell) for host in host_by_path.values()]
        for path, spellings in zip(host_by_path, pair.ask_head(tasks), strict=True):
            inputs.set_spellings(path, spellings or {})

        corpus = Corpus(sites, keeps_every_seed=not code.acts_only_through_functions, generator=inputs.random)
        repetition = stack.enter_context(closing(RepetitionCheck(start_pair, choice.tests, setup.goal.new_names)))
        search = Search(pair, inputs, corpus, repetition, sites, setup.goal)
        search.add_seeds([*inputs.seeds_from_documentation(), *inputs.seeds_from_tests()], hosts_to_record=hosts)
        yield search


def _read_hosts(pair: VersionPair, tests: Sequence[TestId], source_of: Callable[[str], str]) -> list[Host]:
    (descriptions,) = pair.ask_head([Task("describe")])
    hosts = []
    for test in tests:
        if descriptions and test in descriptions:
            hosts.append(read_host(test, HostDescription(**descriptions[test]), source_of(test.path)))
    if not any(hosts):
        raise ServerFailed
    return [host for host in hosts if host]
