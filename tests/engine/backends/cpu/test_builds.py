"""Tests the build of the kernels: the cache, a missing compiler, every instruction set, sanitizers and coverage."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine import LLM, EngineError
from engine.backends.cpu import build
from tests.engine.api_helpers import complete, greedy, oracle
from tests.engine.checkpoints import PROMPT

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
KERNEL_TESTS = [
    ROOT / "tests/engine/models/test_families.py",
    ROOT / "tests/engine/backends/test_invariance.py",
    ROOT / "tests/engine/backends/test_sampling.py",
    ROOT / "tests/engine/models/test_pooling.py::test_float32_matches_sentence_transformers",
    ROOT / "tests/engine/models/test_images.py::test_float32_matches_transformers",
    ROOT / "tests/engine/runtime/test_adapters.py::test_float32_logprobs_match_peft",
    ROOT / "tests/engine/runtime/test_adapters.py::test_logprobs_do_not_depend_on_the_other_adapters_in_the_batch",
    ROOT / "tests/engine/weights/test_quantized.py::test_the_integer_kernels_keep_the_stored_values",
    *sorted(HERE.glob("test_*kernel*.py")),
]
INSTRUCTION_SETS = {
    "avx2": "-march=haswell",
    "avx-vnni": "-march=haswell -mavxvnni",
    "avx512": "-march=skylake-avx512",
    "avx512-vnni": "-march=cascadelake",
    "avx512-bf16": "-march=cooperlake",
    "amx": "-march=sapphirerapids",
}
ASAN = "libasan.so", "libstdc++.so"  # ASan needs libstdc++ preloaded to intercept C++ exceptions
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")


@pytest.fixture
def tiny_sources(tmp_path, monkeypatch):
    """Replaces the kernels by one tiny source file, which compiles at once."""
    (tmp_path / "one.cpp").write_text("int one() { return 1; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path / "cache"))
    return tmp_path


def test_a_build_is_reused_until_its_sources_flags_or_cpu_change(tiny_sources, monkeypatch):
    first = build.build("native")
    made = first.stat().st_mtime_ns
    assert build.build("native") == first and first.stat().st_mtime_ns == made
    libraries = {first, build.build("portable")}
    (tiny_sources / "new.h").write_text("// changed")
    libraries.add(build.build("native"))
    monkeypatch.setenv("ENGINE_CXXFLAGS", "-DANOTHER")
    libraries.add(build.build("native"))
    monkeypatch.setattr(build, "_cpu_features", lambda: "another")
    libraries.add(build.build("native"))
    assert len(libraries) == 5 and all(library.is_file() for library in libraries)


def test_a_build_made_ahead_of_time_needs_no_compiler(tiny_sources, monkeypatch):
    library = build.build()
    monkeypatch.setenv("CXX", "absent++")
    assert build.build() == library


def test_a_failed_build_names_its_cause_and_shows_the_compiler_output(tiny_sources):
    with pytest.raises(EngineError, match=r"(?s)did not compile.*knows no CPU 'abacus'.*error.*abacus"):
        build.build("abacus")
    (tiny_sources / "one.cpp").write_text("#error too old")
    with pytest.raises(EngineError, match=r"(?s)did not compile. Set CXX.*too old"):
        build.build()


def test_a_tilde_in_the_caches_name_is_the_home_folder(tiny_sources, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny_sources))
    monkeypatch.setenv("ENGINE_CACHE", "~/kernels")
    assert build.build().is_relative_to(tiny_sources / "kernels")


def test_a_cache_that_cannot_be_written_is_named(tiny_sources, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE", str(tiny_sources / "one.cpp"))
    with pytest.raises(EngineError, match="ENGINE_CACHE can name another folder"):
        build.build()


def test_a_damaged_library_is_named(tiny_sources, checkpoint):
    build.build().write_bytes(b"")
    with pytest.raises(EngineError, match=r"kernels\.so cannot be loaded.*delete it"):
        LLM(checkpoint())


def test_without_a_compiler_the_engine_says_so_and_uses_paddle(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "absent++")
    with LLM(checkpoint(), dtype="float32") as llm:
        assert llm._engine.backend.name.startswith("paddle") and "apt install g++" in caplog.text
        assert complete(llm, PROMPT, greedy(12)).token_ids == oracle("families")["llama"]["greedy"]
    for options in {"backend": "cpu"}, {"quantization": "wint8"}:
        with pytest.raises(EngineError, match=r"needs a C\+\+ compiler"):
            LLM(checkpoint(), **options)


def test_without_paddle_the_error_names_what_is_really_missing(checkpoint, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("engine.backends.paddle.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "paddle", None)
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(EngineError, match=r"needs a C\+\+ compiler"):
        LLM(checkpoint())
    with pytest.raises(EngineError, match="needs paddle, which comes with Paddock's `engine` extra"):
        LLM(checkpoint(), backend="paddle")
    with pytest.raises(EngineError, match="needs an NVIDIA GPU, and neither Paddle nor PyTorch sees one"):
        LLM(checkpoint(), device="gpu")


def instruction_sets_to_compile():
    """Yields every instruction set. Only the oldest and the newest are compiled by default."""
    for name, flags in INSTRUCTION_SETS.items():
        yield pytest.param(flags, id=name, marks=() if name in ("avx2", "amx") else pytest.mark.full)


@x86_only
@pytest.mark.parametrize("flags", list(instruction_sets_to_compile()))
def test_every_instruction_set_compiles_without_a_warning(tmp_path, flags):
    """An unoptimised build of one translation unit is quick, and still fails on an instruction that the CPU lacks."""
    whole = tmp_path / "whole.cpp"
    whole.write_text("".join(f'#include "{source}"\n' for source in build.SOURCES.glob("*.cpp")))
    command = [*build.compiler(), *build.FLAGS, *flags.split(), "-O0", "-Wall", "-Wextra", "-Werror", "-S", whole]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]


def test_the_benchmarks_probe_of_the_machine_compiles_against_the_kernels_headers():
    probe = ROOT / "benchmarks/engine/limits.cpp"
    command = [*build.compiler(), *build.FLAGS, "-fsyntax-only", "-I", build.SOURCES, probe]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]


WITH_A_SMALL_SIGNAL_STACK = """
import ctypes, sys, pytest
libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(8192)
assert libc.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
assert libc.syscall(158, 0x1023, 18) == -1, "Linux granted AMX"
sys.exit(pytest.main(["-qx", "-p", "no:faulthandler", "-k", "native and (linear or gemm)", sys.argv[1]]))
"""


@pytest.mark.full
@x86_only
def test_the_kernels_fall_back_to_avx512_if_linux_refuses_amx():
    """Linux refuses AMX if a signal stack has no room for its registers. Using them then would kill the process."""
    if "amx_tile" not in build._cpu_features().split():
        pytest.skip("needs amx_tile")
    command = [sys.executable, "-c", WITH_A_SMALL_SIGNAL_STACK, HERE / "test_kernels.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:3000]


def run_kernel_tests(cache, flags, selection="not paddle and not portable", preload=(), **env):
    env = os.environ | env | {"ENGINE_CACHE": str(cache), "ENGINE_CXXFLAGS": flags}
    subprocess.run([sys.executable, "-c", f"import {build.__name__} as b; b.build()"], cwd=ROOT, env=env, check=True)
    if preload:
        found = (
            subprocess.check_output([*build.compiler(), f"-print-file-name={name}"], text=True) for name in preload
        )
        env["LD_PRELOAD"] = " ".join(map(str.strip, found))
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-k", selection, *KERNEL_TESTS]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]


@pytest.mark.full
@pytest.mark.parametrize(
    ("instructions", "newer"),
    {
        "avx2": "avx512bw",
        "avx-vnni": "avx_vnni",
        "avx512": "avx512_vnni",
        "avx512-vnni": "avx512_bf16",
        "avx512-bf16": "amx_tile",
    }.items(),
)
def test_the_kernels_for_older_cpus_pass_on_a_newer_one(tmp_path, instructions, newer):
    if newer not in build._cpu_features().split():
        pytest.skip(f"needs {newer}")
    run_kernel_tests(tmp_path, INSTRUCTION_SETS[instructions], ENGINE_CPU="haswell")


@pytest.mark.full
@x86_only
@pytest.mark.parametrize("cpu", ["skylake-avx512", "cascadelake", "cooperlake", "sapphirerapids"])
def test_the_avx512_builds_link_when_optimised(tmp_path, monkeypatch, cpu):
    monkeypatch.setenv("ENGINE_CACHE", str(tmp_path))
    assert b"avx512\0" in build.build(cpu).read_bytes()


@pytest.mark.full
@x86_only
@pytest.mark.parametrize("flag", ["", "-DEMULATE_SKYLAKE"], ids=["VNNI and BF16", "neither"])
def test_the_avx512_kernels_pass_on_emulated_instructions(tmp_path, flag):
    run_kernel_tests(tmp_path, f"-O1 -Wno-psabi {flag} -include {HERE / 'emulated_avx512.h'}", ENGINE_CPU="haswell")
    assert b"avx512\0" in next(tmp_path.rglob("kernels.so")).read_bytes()


@pytest.mark.full
@x86_only
def test_the_amx_kernels_stay_in_bounds_on_emulated_instructions(tmp_path):
    flags = f"-O1 -Wno-psabi -fsanitize=address -include {HERE / 'emulated_amx.h'}"
    selection = "native and (linear or gemm or overflow or expert)"
    run_kernel_tests(tmp_path, flags, selection, ASAN, ENGINE_CPU="haswell", ASAN_OPTIONS="detect_leaks=0")
    assert b"3AmxI" in next(tmp_path.rglob("kernels.so")).read_bytes()  # the template's mangled name


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")
def test_the_kernels_pass_when_clang_builds_them(tmp_path):
    run_kernel_tests(tmp_path, "", "not paddle", CXX="clang++")


@pytest.mark.full
@pytest.mark.parametrize("cpu", ["native", "portable"])
def test_the_kernels_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path, cpu):
    flags = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    run_kernel_tests(tmp_path, flags, preload=ASAN, ENGINE_CPU=cpu, ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.full
def test_checks_reads_the_kernels_gcov_report(tmp_path):
    """`checks coverage` runs in a repository whose only change adds the kernels."""
    run_kernel_tests(tmp_path / "cache", "-O1 --coverage -fprofile-update=single")
    report, repository = tmp_path / "kernels.xml", tmp_path / "repository"
    gcovr = [sys.executable, "-m", "gcovr", "--root", ROOT, "--filter", build.SOURCES, "--cobertura", report]
    subprocess.run([*gcovr, "--merge-lines", "--gcov-ignore-parse-errors=all", tmp_path / "cache"], check=True)
    report.write_text(report.read_text().replace(str(ROOT), str(repository)))

    shutil.copytree(build.SOURCES, repository / build.SOURCES.relative_to(ROOT))
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Start"], ["add", "."]:
        subprocess.run([*git, *arguments], check=True)
    checks = [Path(sys.executable).with_name("checks"), "coverage", "--base", "HEAD", "--format", "json", report]
    result = subprocess.run(checks, cwd=repository, capture_output=True, text=True)
    assert result.stdout, result.stderr
    coverage = json.loads(result.stdout)["coverage"]
    patch, measured = coverage["patch"], {Path(file["path"]).name for file in coverage["files"]}
    assert measured >= {source.name for source in build.SOURCES.glob("*.cpp")}
    assert patch["misses"] < 0.05 * (patch["hits"] + patch["partials"]), coverage


@pytest.mark.full
@pytest.mark.parametrize("cpu", ["cortex-a53", "neoverse-n1"], ids=["plain NEON", "dot product"])
def test_the_kernels_pass_on_arm(tmp_path, monkeypatch, cpu):
    """Runs the kernel tests on an Arm Python under qemu-user, which has no compiler and so uses the cross-build."""
    root, tools = Path(os.environ.get("ARM_ROOT", "absent")), ("qemu-aarch64", "aarch64-linux-gnu-g++")
    if not (root.is_dir() and all(map(shutil.which, tools))):
        pytest.skip(f"needs {' and '.join(tools)}, and the ARM_ROOT that `make test-full` makes with mmdebstrap")
    for name, value in {"ENGINE_CACHE": tmp_path, "ENGINE_CPU": cpu, "CXX": tools[1]}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    build.build()
    python = [tools[0], "-L", root, "-cpu", cpu, root / "usr/bin/python3.11", "-m", "pytest"]
    tests = [path for path in KERNEL_TESTS if path.stem not in ("test_invariance", "test_collective_kernels")]
    command = [*python, "-qx", "-k", "native", *tests]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"CXX": "absent++"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]
