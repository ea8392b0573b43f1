"""Compiles the kernels into a user cache, keyed by sources, flags, CPU and compiler."""

import fcntl
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine.config import EngineError

SOURCES = Path(__file__).with_name("kernels")
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pthread")
_LIBRARY_FLAGS = ("-fPIC", "-fvisibility=hidden")
_LIBRARY = "kernels.so"


class NoCompilerError(EngineError):
    pass


def build(cpu: str | None = None) -> Path:
    """The library for `cpu`: "native", "portable" or a compiler's name for one. Built now if it is not cached."""
    cpu = cpu or os.environ.get("ENGINE_CPU") or "native"
    flags = [*FLAGS, *_LIBRARY_FLAGS, *cpu_flags(cpu), *shlex.split(os.environ.get("ENGINE_CXXFLAGS", ""))]
    sources = [path.read_text() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    target = _cache() / _digest(*sources, *flags, platform.machine(), _this_cpu() if cpu == "native" else "")
    try:
        command = compiler()
    except NoCompilerError:
        if prebuilt := sorted(target.glob(f"*/{_LIBRARY}")):  # as in an image whose compiler was left behind
            return prebuilt[0]
        raise
    binary = Path(command[0]).resolve()
    library = target / _digest(str(binary), str(binary.stat().st_mtime_ns), *command[1:]) / _LIBRARY
    if not library.exists():
        try:
            _compile([*command, *flags], library)
        except OSError as error:
            raise EngineError(f"the kernels cannot be built: {error}; ENGINE_CACHE can name another folder") from None
        except subprocess.CalledProcessError as error:
            raise EngineError(
                f"the kernels did not compile. {_remedy(cpu, command)}.\n"
                f"{shlex.join(map(str, error.cmd))}\n{error.stderr[:2000].rstrip()}"
            ) from None
    return library


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *arguments in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(name):
            return [path, *arguments]
    raise NoCompilerError(
        f"the cpu backend needs a C++ compiler, and {f'CXX={chosen[0]} was not' if chosen else 'none was'} found; "
        "install one (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`) or set CXX to one"
    )


def cpu_flags(cpu: str) -> list[str]:
    if cpu == "portable":
        return []
    return [f"-march={cpu}" if platform.machine() == "x86_64" else f"-mcpu={cpu}"]


def _compile(command: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():  # another process was building it
            return
        logging.getLogger("engine").warning("Compiling the CPU kernels, which takes about half a minute, once.")
        objects = {source: library.with_name(f"{source.stem}.o") for source in sorted(SOURCES.glob("*.cpp"))}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, ([*command, "-c", source, "-o", output] for source, output in objects.items())))
        _run([*command, "-shared", *objects.values(), "-o", library.with_suffix(".partial")])
        library.with_suffix(".partial").replace(library)


def _run(command: list[str | Path]) -> None:
    subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)


def _remedy(cpu: str, command: list[str]) -> str:
    def accepts(flags: list[str]) -> bool:
        return not subprocess.run([*command, *flags, "-E", "-x", "c++", os.devnull], capture_output=True).returncode

    if accepts([]) and not accepts(cpu_flags(cpu)):
        return f"The compiler knows no CPU {cpu!r}: set ENGINE_CPU or --cpu to one that it does, or to portable"
    return "Set CXX to GCC or Clang with C++17, or use the paddle backend"


def _cache() -> Path:
    if chosen := os.environ.get("ENGINE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddock" / "kernels"


def _this_cpu() -> str:
    """Its features, so that machines that share a home folder do not share a native build."""
    if platform.system() == "Darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features", "isa"))), "")


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
