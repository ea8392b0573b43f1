"""The `engine` command, as a process."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from engine import LLM, SamplingParams
from engine.cli.arguments import parse
from engine.cli.serving_flags import http_settings
from engine.config.engine_args import EngineArgs
from tests.engine.api_helpers import ENGINE, edit_json, greedy, oracle, run_engine
from tests.engine.checkpoints import REAL_MODEL

ROOT = Path(__file__).parents[2]


def test_chat_with_the_real_model_remembers_the_conversation():
    result = run_engine("chat", REAL_MODEL, "--max-tokens=20", stdin="My name is Ada. Say hi.\nWhat is my name?\n")
    assert result.returncode == 0 and "Ada" in result.stdout.splitlines()[-1]


def test_generate_takes_the_flags_of_both_the_engine_and_sampling(checkpoint):
    flags = "--dtype=float32", "--no-enable-prefix-caching", "--seed=3", "--temperature=0.8", "--max-tokens=30"
    with LLM(checkpoint(), dtype="float32", seed=3) as llm:
        (expected,) = llm.generate("é\n", SamplingParams(temperature=0.8, max_tokens=30))[0].outputs
    for prompt, stdin in ("é\n", b""), ("-", "\N{BYTE ORDER MARK}é\r\n".encode()):
        found = subprocess.check_output([ENGINE, "generate", checkpoint(), prompt, *flags], input=stdin)
        assert found.decode() == expected.text + "\n"


def test_every_argument_of_llm_is_a_flag_and_in_the_manual():
    usage, manual = run_engine("generate", "--help").stdout, (ROOT / "docs/engine.md").read_text()
    for option in EngineArgs.arguments():
        assert f"--{option.name.replace('_', '-')}" in usage and f"`{option.name}`" in manual
    assert all(f"`{field.name}`" in manual for field in fields(SamplingParams))


def test_chat_keeps_the_system_prompt_and_clears_the_rest(checkpoint):
    def reply(*messages):
        return llm.chat([{"role": "system", "content": "S"}, *messages], greedy(5))[0].outputs[0].text

    user = {"role": "user", "content": "ab"}
    with LLM(checkpoint()) as llm:
        first = reply(user)
        second = reply(user, {"role": "assistant", "content": first}, user)
    command = [ENGINE, "chat", checkpoint(), "--system=S", "--max-tokens=5", "--ignore-eos"]
    found = subprocess.check_output(command, input="\N{BYTE ORDER MARK}ab\r\n\nab\n/clear\nab\n/exit\nab\n".encode())
    assert first != second and found.decode() == f"{first}\n{second}\n{first}\n"


def test_on_a_terminal_chat_survives_ctrl_c_and_a_line_that_is_too_long(folder):
    edit_json(folder / "config.json", max_position_embeddings=2**20)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[-1].content * 2000 }}")
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = os.environ | {"TERM": "xterm"}
    chat = subprocess.Popen([ENGINE, "chat", folder, "--ignore-eos"], env=env, **terminal)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 65536)
        return seen

    try:
        assert b"Loading weights" in read_until(b">>> ")
        os.write(ours, b"x" * 600 + b"\n")
        assert b"the prompt is too long" in read_until(b"conversation.\r\n>>> ")
        os.write(ours, b"y\n")
        read_until("\N{REPLACEMENT CHARACTER}".encode())  # a random model soon writes a stray byte
        chat.send_signal(signal.SIGINT)
        read_until(b"\n>>> ")
        os.write(ours, b"\x04")
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)


def test_bench_reports_each_workload(folder):
    assert "needs a max_model_len above 512" in run_engine("bench", folder).stderr
    edit_json(folder / "config.json", max_position_embeddings=1024)
    report = json.loads(run_engine("bench", folder, "--rounds=1", "--format=json", "--skip-tokenizer-init").stdout)
    weights = 3 * 72 * (120 + 72 + 3 * 107) + 72 * 263
    assert report["decode"]["gop_per_s"] * 1e9 / report["decode"]["tokens_per_s"] == pytest.approx(2 * weights)
    table = run_engine("bench", folder, "--rounds=1").stdout.splitlines()
    assert [row.split()[0] for row in table[2:]] == ["prefill", "decode", "batch"]


def test_build_prints_where_the_kernels_are():
    assert b"portable\0" in Path(run_engine("build", "--cpu=portable").stdout.strip()).read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--top-p=2"], "top_p is 2.0"), (["--threads=0"], "threads is 0"), (["--max-model-len=2"], "too long")],
)
def test_bad_input_prints_one_line_and_exits_with_2(checkpoint, flags, message):
    result = run_engine("generate", checkpoint(), "xyz", *flags)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("text", "value"),
    [("4096", 4096), ("8k", 8000), ("8K", 8192), ("1.5GB", 15 * 10**8), ("2 GiB", 2**31), ("512Mi", 2**29)],
)
def test_a_size_may_have_a_unit(text, value):
    arguments = parse(["serve", "model", "--kv-cache-memory-bytes", text, "--max-body-bytes", text])
    assert arguments.kv_cache_memory_bytes == arguments.max_body_bytes == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve m --max_model_length 9", "is not a flag of this command; did you mean --max-model-len?"),
        ("serve m --apikey=secret", "--apikey is not a flag of this command; did you mean --api-key?"),
        ("serve m --quant wint8", "--quant is not a flag of this command"),
        ("serve m --disable-prefix-caching", "did you mean --no-enable-prefix-caching?"),
        ("serve m --allowed-origins example.com", "a scheme and a host with no path, such as https://example.com"),
        ("serve m --allowed-origins https://example.com/app", "with no path, such as https://example.com"),
        ("chat --model m", "give the model's name alone, without --model"),
        ("serve m.gguf --tokenizer m", "the tokeniser is read from the model's folder or GGUF file"),
        ("generate m two words", "'words' is one argument too many; put text that has spaces in quotes"),
        ("serve m --max-model-len 1.5", "'1.5' is not a whole number, such as 4096, 4K or 2GB"),
        ("chat m --speculative-config {method:ngram}", "in a shell, put it in single quotes"),
    ],
)
def test_a_mistyped_command_gets_a_two_line_explanation(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        parse(words.split())
    usage, error = capsys.readouterr().err.splitlines()
    assert usage.startswith(f"usage: engine {words.split()[0]} MODEL") and error.endswith(message)


def test_output_survives_a_terminal_that_lacks_its_characters(checkpoint):
    result = run_engine(
        "generate", checkpoint(), "x", "--max-tokens=40", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert result.returncode == 0 and "?" in result.stdout


def test_the_cpu_backend_never_imports_paddle(checkpoint):
    code = f"import sys, engine; engine.LLM({str(checkpoint())!r}).generate('x'); print('paddle' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.full
def test_a_wheel_installed_elsewhere_works_bare_and_with_the_extra(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (wheel,), scripts = tmp_path.glob("*-py3-none-any.whl"), tmp_path / "venv/bin"
    there = {"program": scripts / "engine", "cwd": tmp_path, "env": os.environ | {"ENGINE_CACHE": str(tmp_path)}}

    subprocess.run([scripts / "pip", "install", "-q", wheel], check=True)
    subprocess.run([scripts / "python", "-c", "from engine import SamplingParams"], cwd=tmp_path, check=True)
    assert run_engine("--version", **there).stdout.startswith("engine ")
    result = run_engine("chat", REAL_MODEL, **there)
    assert result.returncode == 2 and "pip install '.[engine-base]'" in result.stderr

    subprocess.run([scripts / "pip", "install", "-q", f"{wheel}[engine-base]"], check=True)
    expected = oracle("smollm2")["prompt-0"]
    result = run_engine("generate", REAL_MODEL, expected["prompt"], "--max-tokens=24", "--dtype=float32", **there)
    assert result.stdout == expected["text"] + "\n" and "Compiling" in result.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (['["*"]'], ["*"]),
        (['["https://a.test", "http://b.test:8080"]', "null"], ["https://a.test", "http://b.test:8080", "null"]),
        (["HTTPS://Page.test:443/", "http://[::1]:3000"], ["https://page.test", "http://[::1]:3000"]),
    ],
)
def test_allowed_origins_are_spelled_as_a_browser_sends_them(words, expected):
    assert http_settings(parse(["serve", "model", "--allowed-origins", *words])).allowed_origins == expected
