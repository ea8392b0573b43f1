"""Runs the Dockerfile's steps without a container engine: each stage in a folder, on this machine's Python."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from tests.engine.server.running import COMPLETIONS, ServerProcess, X

ROOT = Path(__file__).parents[3]
ONLY_IN_A_CONTAINER = ("USER", "VOLUME", "EXPOSE", "CMD")


def instructions(root):
    text = re.sub(r"(?<![\w.])/(source|opt|models)\b", rf"{root}/\1", (ROOT / "Dockerfile").read_text())
    return [line.split(maxsplit=1) for line in text.splitlines() if line and not line.startswith("#")]


def build(root, base_path):
    """Returns the last stage's environment and commands. Only the files that it copies survive the first stage."""
    arguments, env, commands, folder = {}, {}, {}, root
    for name, rest in instructions(root):
        if name == "FROM":
            if root.exists():
                root.rename(root.with_name("build"))
            root.mkdir()
            env, folder = {"PATH": base_path}, root
        elif name == "ARG":
            key, _, default = rest.partition("=")
            env[key] = arguments.setdefault(key, default)
        elif name == "WORKDIR":
            (folder := Path(rest)).mkdir()
        elif name == "COPY":
            *sources, target = rest.split()
            if sources[0] == "--from=build":
                sources = [root.with_name("build") / Path(source).relative_to(root) for source in sources[1:]]
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["cp", "-a", *sources, folder / target], cwd=ROOT, check=True)
        elif name == "ENV":
            env |= dict(Template(pair).substitute(env).split("=") for pair in rest.split())
        elif name == "RUN" and not rest.startswith("apt-get"):
            tools = {"PATH": f"{env['PATH']}:{os.environ['PATH']}", "PYTHONPATH": ""}
            subprocess.run(rest, shell=True, cwd=folder, env=os.environ | env | tools, check=True)
        elif name in ("HEALTHCHECK", "ENTRYPOINT"):
            commands[name] = json.loads(rest[rest.index("[") :])
        else:
            assert name in ("RUN", *ONLY_IN_A_CONTAINER)
    shutil.rmtree(root.with_name("build"))
    return env, commands


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the Dockerfile's default CPU is an x86-64 one")
def test_the_images_steps_give_a_server_that_needs_no_compiler(tmp_path, tiny_model):
    (base := tmp_path / "base").mkdir()
    (base / "python").symlink_to(Path(sys.executable).resolve())
    env, commands = build(tmp_path / "root", str(base))
    assert not any(shutil.which(compiler, path=env["PATH"]) for compiler in ("c++", "g++", "clang++"))
    program, *arguments = commands["ENTRYPOINT"]
    there = {"program": shutil.which(program, path=env["PATH"]), "env": env | {"PYTHONPATH": "", "CXX": ""}}
    with ServerProcess(*arguments, tiny_model, "--host=127.0.0.1", "--quantization=wint8", **there) as server:
        body = {"prompt": "x", "max_tokens": 3, "logit_bias": {X: 100}, "guided_regex": "x+"}
        assert server.ask(COMPLETIONS, body).json["choices"][0]["text"] == "xxx" and "on cpu (avx2" in server.log
        probe = [word.replace(":8000", f":{server.port}") for word in commands["HEALTHCHECK"]]
        assert subprocess.run(probe, env=env).returncode == 0
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert subprocess.run(probe, env=env, capture_output=True).returncode == 1
