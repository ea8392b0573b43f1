"""The engine's manual names only what exists, documents every flag, and shows real output."""

import os
import re
import subprocess
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from engine.cli.arguments import parse
from engine.config.engine_args import EngineArgs
from engine.config.flags import flag_name
from engine.models import FAMILIES
from tests.engine.api_helpers import ENGINE
from tests.engine.checkpoints import REAL_MODEL
from tests.engine.server.running import serve

ROOT = Path(__file__).parents[2]
COMMANDS = ("generate", "chat", "bench", "build", "cache", "serve", "route")
USER_PAGES = ("engine.md", "models.md", "serving.md", "serving-api.md", "serving-split.md")
USER_PAGES += ("tool-calling.md", "responses-api.md", "anthropic-api.md", "vllm.md")
USER_PAGES += ("embeddings.md", "images.md", "lora.md")
# Each architecture page, with the folder that its paths are relative to.
ARCHITECTURE_PAGES = {
    "engine-architecture.md": "engine",
    "serving-architecture.md": "engine",
    "cpu-backend.md": "engine/backends/cpu",
}
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w-])")
ENGINE_VARIABLE = re.compile(r"\bENGINE_[A-Z_]+")
# A command of another program, up to the end of its line or a pipe.
OTHER_COMMAND = re.compile(r"\b(curl|docker|pip|python|ray start) [^|\n]*")


def parse_page(page):
    return MarkdownIt().enable("table").parse((ROOT / "docs" / page).read_text())


def code_spans(page):
    spans = []
    for token in parse_page(page):
        spans += [child.content for child in token.children or () if child.type == "code_inline"]
    return spans


def code_blocks(page):
    return [token for token in parse_page(page) if token.type == "fence"]


def all_code(pages):
    """Returns the pages' code spans and code blocks as one text."""
    pieces = []
    for page in pages:
        pieces += code_spans(page)
        pieces += [block.content for block in code_blocks(page)]
    return "\n".join(pieces)


def flags_in_manual(pages):
    return set(FLAG.findall(OTHER_COMMAND.sub("", all_code(pages))))


@pytest.fixture(scope="module")
def engine_source():
    files = [path for path in (ROOT / "engine").rglob("*") if path.suffix in (".py", ".cpp", ".h")]
    return "\n".join(path.read_text() for path in files)


@pytest.fixture
def real_flags(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # argparse would otherwise wrap a line in the middle of a flag
    for words in [], *([command] for command in COMMANDS):
        with pytest.raises(SystemExit):
            parse([*words, "--help"])
    help_text = capsys.readouterr().out
    assert "{" + ",".join(COMMANDS) + "}" in help_text
    return set(FLAG.findall(help_text))


def is_flag_of_serve(flag, capsys):
    with suppress(SystemExit):
        parse(["serve", "model", flag])
    return "is not a flag" not in capsys.readouterr().err


def test_every_flag_in_the_manual_exists(real_flags, capsys):
    pages = [*USER_PAGES, *ARCHITECTURE_PAGES]
    unlisted_flags = flags_in_manual(pages) - real_flags  # vLLM's flags that do nothing are left out of the help
    assert [flag for flag in unlisted_flags if not is_flag_of_serve(flag, capsys)] == []


def test_every_flag_is_in_the_manual(real_flags):
    documented = flags_in_manual(USER_PAGES)
    # The table of options lists each one under its name in Python, which stands for its flags too.
    options_table = (ROOT / "docs/engine.md").read_text().partition("\n## Options\n")[2].partition("\n## ")[0]
    for name in re.findall(r"^\| `(\w+)` \|", options_table, re.MULTILINE):
        assert name in [option.name for option in EngineArgs.arguments()]
        documented |= {flag_name(name), flag_name(f"no_{name}")}
    assert real_flags - documented == set()


def test_the_manual_and_the_source_have_the_same_environment_variables(engine_source):
    in_manual = set(ENGINE_VARIABLE.findall(all_code(USER_PAGES)))
    python_source = "\n".join(path.read_text() for path in (ROOT / "engine").rglob("*.py"))
    assert in_manual == set(ENGINE_VARIABLE.findall(python_source))
    for variable in "CXX", "XDG_CACHE_HOME", "XDG_STATE_HOME":
        assert variable in all_code(USER_PAGES)
        assert f'"{variable}"' in engine_source


def test_every_family_is_in_the_table_of_models():
    listed = {span for span in code_spans("models.md") if span.endswith(("ForCausalLM", "Model", "Generation"))}
    assert listed == {family.architectures[0] for family in FAMILIES}


@pytest.mark.parametrize(("page", "folder"), ARCHITECTURE_PAGES.items())
def test_the_files_and_names_in_an_architecture_page_exist(page, folder, engine_source):
    words_in_source = set(re.findall(r"\w+", engine_source))
    missing = []
    for span in code_spans(page):
        if span.endswith((".py", ".cpp", ".h", "/")):
            if not (ROOT / folder / span).exists() and not (ROOT / span).exists():
                missing.append(span)
        elif re.fullmatch(r"[\w.]+", span) and not span.isupper() and not span.endswith(".json"):
            is_regression_suite = (ROOT / "tests/regression" / span).is_dir()
            if not is_regression_suite and not words_in_source.issuperset(span.split(".")):
                missing.append(span)
    assert missing == []


def console_examples():
    """Yields each `$ command` of the pages that need no server, with the output that follows it."""
    for page in "engine.md", "models.md", "vllm.md":
        for block in code_blocks(page):
            if block.info == "console":
                for example in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
                    command, _, output = example.partition("\n")
                    yield pytest.param(command, output, id=command)


@pytest.mark.full
@pytest.mark.parametrize(("command", "output"), list(console_examples()))
def test_a_command_prints_what_the_manual_shows(command, output, tmp_path):
    env = os.environ | {"PATH": f"{Path(ENGINE).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert (result.stderr if result.returncode else result.stdout) == output


def python_examples(page):
    """Returns each block of Python on a page, with the block after it, which shows its output."""
    pairs = [(code.content, output.content) for code, output in pairwise(code_blocks(page)) if code.info == "python"]
    assert pairs
    return pairs


@pytest.mark.full
def test_the_example_of_the_python_api_prints_what_the_manual_shows(capsys):
    for code, output in python_examples("engine.md") + python_examples("embeddings.md"):
        exec(code, {})
        assert capsys.readouterr().out.rstrip() == output.rstrip()


@pytest.mark.full
def test_the_examples_of_the_http_api_print_what_the_manual_shows(capsys):
    variables = {}  # each example continues the one before it
    with serve(REAL_MODEL) as server:
        for code, output in python_examples("serving-api.md") + python_examples("responses-api.md"):
            exec(code.replace("http://localhost:8000", server.url), variables)
            assert capsys.readouterr().out.rstrip() == output.rstrip()
        variables["client"].close()
