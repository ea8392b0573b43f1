"""Makes logs by running real tools, and adds the timestamps and markers that each CI system adds."""

import io
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from checks.config.settings import read_settings
from checks.explain.explain_log import explain_log
from tests.checks.repo import ROOT, Repo

STAMP = "2026-01-05T10:00:00.1234567Z "
NOISE = "".join(f"building part {number} of the project\n" for number in range(60))


@cache
def words(lang="en"):
    return read_settings(ROOT, lang).say


def explain(log, lang="en"):
    return explain_log(io.BytesIO(log if isinstance(log, bytes) else log.encode()), words(lang))


def output_of_failure(folder, command, files=None, needs=()):
    """Run a shell command that must fail, and return its output. `python` is the interpreter that runs the tests."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for tool in ("bash", *needs):
        if not shutil.which(tool, path=path):
            pytest.skip(f"{tool} is not installed")
    Repo(folder).write(files or {})
    done = subprocess.run(
        ["bash", "-ec", command],
        cwd=folder,
        env=os.environ | {"PATH": path, "LC_ALL": "C", "PYTHONUTF8": "1", "COLUMNS": "80"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=300,
    )
    assert done.returncode, done.stdout
    return done.stdout.decode()


def github_step(command, output="", code=0):
    """Return the log of a `run` step that prints `output` and exits with `code`."""
    ending = f"##[error]Process completed with exit code {code}.\n" if code else ""
    echo = f"\x1b[36;1m{command}\x1b[0m\nshell: /usr/bin/bash -e {{0}}\n"
    return f"##[group]Run {command}\n{echo}##[endgroup]\n{output}{ending}"


def github_job(*steps, ended=True):
    """Return the log of a job with these steps. If `ended` is false, the log stops after the last step."""
    ending = "Post job cleanup.\n[command]/usr/bin/git version\nCleaning up orphan processes\n" if ended else ""
    text = "".join(["Current runner version: '2.330.0'\n", *steps, ending])
    return "\ufeff" + "".join(f"{STAMP}{line}\n" for line in text.split("\n")[:-1])


# Each function below returns the log of a job in which one step fails with `output`. To mislead the search, an earlier
# step prints a worse-looking error, and the clean-up prints another.
EARLY_ERROR = "probe.c:1:10: fatal error: zstd.h: No such file or directory\nbuilding without zstd\n" + NOISE
LATE_ERRORS = NOISE + "Error response from daemon: No such container: db\nERROR: the cache could not be saved\n"


def github(output):
    return github_job(
        github_step("./configure", EARLY_ERROR),
        github_step("./ci", output, 1),
        github_step("docker rm db", LATE_ERRORS, 1),
    )


def gitlab(output):
    def section(name, title, body):
        return f"section_start:100:{name}\r\x1b[0K\x1b[36;1m{title}\x1b[0;m\n{body}section_end:101:{name}\r\x1b[0K"

    script = f"\x1b[32;1m$ ./configure\x1b[0;m\n{EARLY_ERROR}\x1b[32;1m$ ./ci\x1b[0;m\n{output}"
    return (
        section("step_script", 'Executing "step_script" stage of the job script', script)
        + section("after_script", "Running after_script", LATE_ERRORS)
        + "\x1b[31;1mERROR: Job failed: exit code 1\n\x1b[0;m\n"
    )


def jenkins(output):
    text = (
        f"[Pipeline] sh\n+ ./configure\n{EARLY_ERROR}"
        f"[Pipeline] sh\n+ ./ci\n{output}[Pipeline] }}\n[Pipeline] // stage\n"
        f"[Pipeline] {{ (Declarative: Post Actions)\n[Pipeline] sh\n{LATE_ERRORS}[Pipeline] End of Pipeline\n"
        "ERROR: script returned exit code 1\nFinished: FAILURE"
    )
    note = "\x1b[8mha:////4NtYw5J0AAAAph+LCAAAAAAAAP9=\x1b[0m"
    stamp = "[2026-01-05T10:00:00.123Z] "
    return "".join(f"{note if line.startswith('[Pipeline]') else stamp}{line}\n" for line in text.split("\n"))


def travis(output):
    def command(name, body, code):
        ending = (
            f'travis_time:end:0a1b:start=1,finish=2\r\x1b[0K\x1b[31;1mThe command "{name}" exited with {code}.\x1b[0m\n'
        )
        return f"travis_time:start:0a1b\r\x1b[0K$ {name}\n{body}{ending}"

    after = f"travis_fold:start:after_failure\r\x1b[0K$ docker rm db\n{LATE_ERRORS}\nDone. Your build exited with 1.\n"
    return (command("./configure", EARLY_ERROR, 0) + command("./ci", output, 1) + after).replace("\n", "\r\n")


def azure(output):
    text = (
        f"##[section]Starting: Configure\n{EARLY_ERROR}##[section]Finishing: Configure\n"
        f"##[section]Starting: CI\n{output}"
        f"##[error]Bash exited with code '1'.\n##[section]Finishing: CI\n"
        f"##[section]Starting: Finalize Job\n{LATE_ERRORS}"
    )
    return "".join(f"{STAMP}{line}\r\n" for line in text.split("\n")[:-1])


def buildkite(output):
    text = (
        f"~~~ Running global pre-command hook\n{EARLY_ERROR}~~~ Running commands\n{output}"
        f"\x1b[31m🚨 Error: The command exited with status 1\x1b[0m\n~~~ Running global pre-exit hook\n{LATE_ERRORS}"
    )
    return "".join(f"\x1b_bk;t=1767607200000\x07{line}\r\n" for line in text.split("\n")[:-1])


CI_SYSTEMS = [github, gitlab, jenkins, travis, azure, buildkite]
