"""Compiles the kernels into a per-user cache, whose key is the sources, the flags, the CPU and the compiler."""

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
from engine.config.flags import absolute_path

SOURCES = Path(__file__).with_name("kernels")
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-pthread")
_LIBRARY_FLAGS = ("-fPIC", "-fvisibility=hidden")
_LIBRARY = "kernels.so"


class NoCompilerError(EngineError):
    """There is neither a C++ compiler nor a cached build."""


def build(cpu: str | None = None) -> Path:
    """Returns the path of the kernel library, and compiles it first if it is not cached.

    `cpu` is "native", "portable" or a value for the compiler's -march (-mcpu on Arm). The default is ENGINE_CPU, or
    else "native". The library is at CACHE/<hash of sources, flags and CPU>/<hash of compiler>/kernels.so.
    """
    cpu = cpu or os.environ.get("ENGINE_CPU") or "native"
    user_flags = shlex.split(os.environ.get("ENGINE_CXXFLAGS", ""))
    flags = [*FLAGS, *_LIBRARY_FLAGS, *cpu_flags(cpu), *user_flags]
    sources = [path.read_text() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    features = _cpu_features() if cpu == "native" else ""
    build_folder = _cache_folder() / _digest(*sources, *flags, platform.machine(), features)
    try:
        command = compiler()
    except NoCompilerError:
        # Any compiler's build will do. A container image may have been built with a compiler that it does not include.
        prebuilt = sorted(build_folder.glob(f"*/{_LIBRARY}"))
        if prebuilt:
            return prebuilt[0]
        raise
    executable = Path(command[0]).resolve()
    compiler_hash = _digest(str(executable), str(executable.stat().st_mtime_ns), *command[1:])
    library = build_folder / compiler_hash / _LIBRARY
    if not library.exists():
        try:
            _compile([*command, *flags], library)
        except OSError as error:
            raise EngineError(f"the kernels cannot be built: {error}; ENGINE_CACHE can name another folder") from None
        except subprocess.CalledProcessError as error:
            raise EngineError(
                f"the kernels did not compile. {_advice_for_failed_build(cpu, command)}.\n"
                f"{shlex.join(map(str, error.cmd))}\n{error.stderr[:2000].rstrip()}"
            ) from None
    return library


def compiler() -> list[str]:
    """Returns the command in CXX, or else the first common C++ compiler on the PATH."""
    configured = shlex.split(os.environ.get("CXX", ""))
    candidates = [configured] if configured else [["c++"], ["g++"], ["clang++"]]
    for name, *arguments in candidates:
        path = shutil.which(name)
        if path:
            return [path, *arguments]
    problem = f"CXX={configured[0]} was not found" if configured else "none was found"
    raise NoCompilerError(
        f"the cpu backend needs a C++ compiler, and {problem}; "
        "install one (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`) or set CXX to one"
    )


def build_key(library: Path) -> str:
    """Returns the hashes of the sources, the flags, the CPU and the compiler from the path that `build` returned."""
    return "/".join(library.parts[-3:-1])


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddock"


def cpu_flags(cpu: str) -> list[str]:
    if cpu == "portable":
        return []
    return [f"-march={cpu}" if platform.machine() == "x86_64" else f"-mcpu={cpu}"]


def _compile(command: list[str], library: Path) -> None:
    """Compiles the sources in parallel, under a lock between processes. The library appears only once it is whole."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():  # another process built it while this one waited for the lock
            return
        logging.getLogger("engine").warning("Compiling the CPU kernels, which takes about half a minute, once.")
        objects = {source: library.with_name(f"{source.stem}.o") for source in sorted(SOURCES.glob("*.cpp"))}
        compile_commands: list[list[str | Path]] = [
            [*command, "-c", source, "-o", output] for source, output in objects.items()
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_run, compile_commands))  # reading the results raises any error
        partial = library.with_suffix(".partial")
        _run([*command, "-shared", *objects.values(), "-o", partial])
        partial.replace(library)


def _run(command: list[str | Path]) -> None:
    subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)


def _advice_for_failed_build(cpu: str, command: list[str]) -> str:
    def accepts(flags: list[str]) -> bool:
        result = subprocess.run([*command, *flags, "-E", "-x", "c++", os.devnull], capture_output=True)
        return result.returncode == 0

    if accepts([]) and not accepts(cpu_flags(cpu)):
        return f"The compiler knows no CPU {cpu!r}: set ENGINE_CPU or --cpu to one that it does, or to portable"
    return "Set CXX to GCC or Clang with C++17, or use the paddle backend"


def _cache_folder() -> Path:
    configured = os.environ.get("ENGINE_CACHE")
    if configured:
        return absolute_path(configured)
    return user_cache_folder() / "kernels"


def _cpu_features() -> str:
    """Describes this CPU, so that different machines with a shared home folder do not share a native build."""
    if platform.system() == "Darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features", "isa"))), "")


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
