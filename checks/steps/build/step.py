"""The `build` step."""

from checks.context import RunContext
from checks.core.observation import Observation
from checks.core.policy import Build
from checks.core.temporary import temporary_folder
from checks.python.interpreter import Interpreter
from checks.runner.progress import announce_step
from checks.runner.shell import run_shell
from checks.steps.build.results import BuildResult
from checks.steps.build.rules import RULES
from checks.steps.ci_results import CiResults, copy_finding, findings_to_copy
from checks.steps.local_environment import LocalEnvironment
from checks.steps.protocol import Step
from checks.steps.report_builder import ReportBuilder


class BuildStep(Step[BuildResult]):
    def collect(self, context: RunContext, local: LocalEnvironment) -> BuildResult | None:
        build = context.build
        if build is None or {"tests", "commands", "measure"}.issubset(context.options.skip):
            return None
        archive = context.options.build_archive
        if archive:
            from checks.steps.build.archive import unpack_outputs

            if unpack_outputs(context, archive):
                return BuildResult(failure=None)
        return run_build(context, build, local.interpreter)

    def merge(self, context: RunContext, ci: CiResults) -> BuildResult | None:
        """If the pull request's own policy hid this finding, the suites that did not run still keep it from passing."""
        reports = [report for report in ci.all_reports if "build" in report.steps]
        findings = [finding for report in reports for finding in findings_to_copy(report, RULES)]
        return BuildResult(copy_finding(context, findings[0]) if findings else None) if reports else None

    def judge(self, context: RunContext, data: BuildResult, report: ReportBuilder) -> None:
        if data.failure:
            report.observations.append(data.failure)


STEP = BuildStep()


def run_build(context: RunContext, build: Build, interpreter: Interpreter) -> BuildResult:
    from checks.steps.command_outcome import describe_failure, log_text  # most projects have no build

    say = context.settings.say
    announce_step(say("build.progress"))
    with temporary_folder() as folder:
        env = interpreter.command_environment()
        result = run_shell(build.run, context.project.folder, env, build.timeout, folder / "build.log")
        context.cache.write("logs/build/head.log", log_text(result))
        if result.exit_code == 0:
            return BuildResult(failure=None)
        failure = describe_failure(result, build.timeout, say)
    return BuildResult(Observation("build-failed", {"cause": failure.cause}, detail=failure.excerpt))
