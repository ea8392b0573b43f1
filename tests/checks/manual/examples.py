"""Runs the examples in the manual, so that the output which a page shows is real.

Each `##` section of a page starts in a fresh copy of `SAMPLE_PROJECT`, on the branch `work`. Its blocks apply in order:

- A block whose first line is a comment holding only a path, such as `# shop/cart.py`, is written to that file.
- In a `console` block, each `$ command` is run, and the lines below it are its output.

In a section that is headed by a rule's ID, the output is cut down to the verdict and that rule's findings. The first
`checks` command there must report the rule, and the last must not.

`python -m tests.checks.manual.examples [PAGE...]`, which `make manual` calls, rewrites the output in the pages.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from checks.config.registry import all_rules
from tests.checks.repo import ROOT, Repo

# The engine's pages show commands that need a model, so only the pages about `checks` are run.
ENGINE_PAGE_PREFIXES = ("engine", "serving", "models", "cpu-backend", "gpu", "vllm", "anthropic-api")
PAGES = sorted(page for page in ROOT.glob("docs/**/*.md") if not page.name.startswith(ENGINE_PAGE_PREFIXES))
SAMPLE_PROJECT = {
    "shop/__init__.py": "",
    "shop/cart.py": """
        # shop/cart.py
        def total(prices):
            return sum(prices)
        """,
    "tests/test_cart.py": """
        # tests/test_cart.py
        from shop.cart import total


        def test_total():
            assert total([2, 3]) == 5
        """,
    "README.md": "# shop\n",
    ".gitignore": ".venv\ndescription.md\n",
}
# Fixed names and dates give every commit the same hash in every run.
GIT_ENVIRONMENT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
for role in ("AUTHOR", "COMMITTER"):
    GIT_ENVIRONMENT[f"GIT_{role}_NAME"] = "Test"
    GIT_ENVIRONMENT[f"GIT_{role}_EMAIL"] = "test@example.com"
    GIT_ENVIRONMENT[f"GIT_{role}_DATE"] = "2026-01-01T00:00:00Z"
FILE_COMMENT = re.compile(r"(?:#|//|<!--) (?P<path>[\w./-]*\.\w+)(?: -->)?\n")
DURATION = re.compile(r"\b\d+\.\d s\b")


@dataclass
class Section:
    heading: str
    blocks: list  # markdown-it's fence tokens

    @property
    def rule(self):
        name = self.heading.strip("`")
        return name if name in all_rules() else None


def sections_with_commands(page):
    sections = [Section("", [])]
    tokens = MarkdownIt().parse(page.read_text())
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.tag == "h2":
            sections.append(Section(tokens[index + 1].content, []))
        elif token.type == "fence":
            sections[-1].blocks.append(token)
    return [section for section in sections if any(block.info == "console" for block in section.blocks)]


def run_section(section, folder):
    """Return each `console` block of a section, with the text that it should hold."""
    project = Repo(folder.resolve() / "shop").write(SAMPLE_PROJECT)
    (project.path / ".venv").symlink_to(sys.prefix)
    _run("git init -qb main && git add -A && git commit -qm 'Add the cart' && git switch -qc work", project.path)

    transcripts, reports_rule = [], []
    for block in section.blocks:
        if file_comment := FILE_COMMENT.match(block.content):
            project.write({file_comment["path"]: block.content})
        elif block.info == "console":
            transcript = ""
            for command in re.findall(r"^\$ (.*)", block.content, re.MULTILINE):
                output = _run(command, project.path)
                if section.rule and re.search(r"\bchecks (run|lint|plan|coverage)", command):
                    reports_rule.append(f"[{section.rule}]" in output)
                    output = _only_findings_of(section.rule, output)
                transcript += f"$ {command}\n{output}"
            transcripts.append((block, transcript))
    if section.rule:
        assert reports_rule[0], f"The example does not trigger {section.rule}: {transcripts[0][1]}"
        assert not reports_rule[-1], f"The example's fix does not resolve {section.rule}: {transcripts[-1][1]}"
    return transcripts


def without_durations(text):
    return DURATION.sub("0.0 s", text)


def _run(command, folder):
    """Return a command's standard output, or its error message if it printed nothing else."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GITHUB_", "CHECKS_"))}
    # The manual shows what a user's machine prints. With either of these variables, pytest prints longer summaries.
    for name in ("CI", "BUILD_NUMBER"):
        environment.pop(name, None)
    environment |= GIT_ENVIRONMENT | {"NO_COLOR": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "120"}
    environment["PATH"] = f"{Path(sys.prefix, 'bin')}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", command], cwd=folder, env=environment, capture_output=True, text=True)
    output = (done.stdout or done.stderr).replace(str(folder), "~/shop")
    return "".join(line.rstrip() + "\n" for line in output.splitlines())


def _only_findings_of(rule, report):
    """Return the verdict line of a text report, and each finding of `rule` with the indented lines below it."""
    verdict, *lines = report.splitlines(keepends=True)
    kept, in_finding = [verdict], False
    for line in lines:
        in_finding = f"[{rule}]" in line or (in_finding and line.startswith("    "))
        if in_finding:
            kept.append(line)
    return "".join(kept)


def rewrite(page):
    lines = page.read_text().splitlines(keepends=True)
    transcripts = []
    for section in sections_with_commands(page):
        with tempfile.TemporaryDirectory() as folder:
            transcripts += run_section(section, Path(folder))
    for block, transcript in reversed(transcripts):
        if without_durations(transcript) != without_durations(block.content):
            opening_fence, after_closing_fence = block.map
            lines[opening_fence + 1 : after_closing_fence - 1] = [transcript]
    page.write_text("".join(lines))


if __name__ == "__main__":
    for name in sys.argv[1:] or PAGES:
        rewrite(Path(name))
