"""The `commands` step."""

from collections.abc import Iterator
from typing import Literal

from checks.context import RunContext
from checks.core.messages import NameList
from checks.core.observation import Observation
from checks.core.report import CommandProblem, CommandResult
from checks.runner.progress import announce_step
from checks.steps.build.results import build_has_failed
from checks.steps.ci_results import CiResults, valid_place
from checks.steps.commands.policy import CommandPolicy, CommandsKeys
from checks.steps.commands.results import CommandResults
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder

_MAX_PROBLEMS_PER_COMMAND = 20


class CommandsStep(Step[CommandResults]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> CommandResults | None:
        commands = selected_commands(context)
        if not commands:
            return None
        if build_has_failed(context):
            return CommandResults([CommandResult(name=name, status="skipped") for name in commands])

        from checks.steps.commands.run_command import run_command  # its XML parser is slow to import

        say = context.settings.say
        results = CommandResults()
        for name, command in commands.items():
            announce_step(say("progress.start", suite=name))
            result, coverage_reports = run_command(context, local.interpreter, local.command_copy, name, command)
            status = say(f"status.{result.status}")
            announce_step(say("progress.finished", suite=name, seconds=f"{result.seconds:.1f}", status=status))
            results.commands.append(result)
            results.coverage_reports += coverage_reports
        return results

    def merge(self, context: RunContext, ci: CiResults) -> CommandResults | None:
        """The base branch's policy says which commands must have run. If several jobs ran one, a failure counts."""
        if not ci.expects_reports:
            return None
        not_reported: Literal["planned", "skipped"] = "planned" if ci.waiting_reason else "skipped"
        results = {name: CommandResult(name=name, status=not_reported) for name in selected_commands(context)}
        for report in ci.all_reports:
            for command in report.commands:
                has_failed = command.name in results and results[command.name].status == "failed"
                if command.status in ("passed", "failed") and not has_failed:
                    results[command.name] = command
        return CommandResults(list(results.values())) if results else None

    def judge(self, context: RunContext, data: CommandResults, report: ReportBuilder) -> None:
        report.commands = data.commands
        for command in data.commands:
            report.observations += _observe(context, command)


STEP = CommandsStep()


def selected_commands(context: RunContext) -> dict[str, CommandPolicy]:
    commands = CommandsKeys.of(context.policy).commands
    return {name: command for name, command in commands.items() if context.triggers(command.paths)}


def _observe(context: RunContext, command: CommandResult) -> Iterator[Observation]:
    name = command.name
    if command.status == "skipped" and not build_has_failed(context):
        yield Observation("command-missing", {"name": name})
    if command.cause or (command.status == "failed" and not command.rewritten and not command.failures):
        yield Observation("command-failed", {"name": name, "cause": command.cause or "-"}, detail=command.excerpt)
    if command.rewritten:
        path, _ = valid_place(context, command.rewritten[0], None)
        facts = {"name": name, "files": NameList(command.rewritten)}
        yield Observation("command-rewrote-files", facts, path=path, detail=command.diff)
    for failure in command.failures[:_MAX_PROBLEMS_PER_COMMAND]:
        yield _observe_problem(context, "command-test-failed", name, failure)
    for diagnostic in command.diagnostics[:_MAX_PROBLEMS_PER_COMMAND]:
        yield _observe_problem(context, "command-diagnostic", name, diagnostic)


def _observe_problem(context: RunContext, rule: str, command: str, problem: CommandProblem) -> Observation:
    path, line = valid_place(context, problem.path, problem.line)
    facts = {"name": command, "code": problem.name, "message": problem.message}
    return Observation(rule, facts, path=path, line=line, detail=problem.detail)
