"""Compares `checks run` with plain pytest on generated projects of 5,000 and of 50,000 test functions.

The tests do almost nothing, so whatever `checks` spends on each test shows in full. Both sides start with bytecode.
"""

import shutil
import statistics
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

from timing import BIN, START_UP_SECONDS, Cost, compile_checks, git, once, once_with_children, row

SIZES = (5_000, 50_000)
TESTS_PER_FILE = 100
FUNCTIONS_PER_MODULE = 20
MAX_CHANGE_OF_MULTIPLE = 0.2


def write_project(folder: Path, num_tests: int) -> None:
    """Commit a package with one module for each test file, and then a fix to one function with its test."""
    (folder / "shop").mkdir()
    (folder / "tests").mkdir()
    (folder / "shop/__init__.py").touch()
    (folder / ".gitignore").write_text("__pycache__\n")
    for module in range(num_tests // TESTS_PER_FILE):
        functions = [
            f"def price_{index}(count):\n    return count * {index}\n" for index in range(FUNCTIONS_PER_MODULE)
        ]
        (folder / f"shop/part_{module}.py").write_text("\n\n".join(functions))
        tests = [f"from shop import part_{module} as part\n"]
        for count in range(TESTS_PER_FILE):
            index = count % FUNCTIONS_PER_MODULE
            tests.append(f"def test_{count}():\n    assert part.price_{index}({count}) == {count * index}\n")
        (folder / f"tests/test_part_{module}.py").write_text("\n\n".join(tests))
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Start")

    source = folder / "shop/part_0.py"
    source.write_text(source.read_text().replace("count * 1\n", "max(count, 0) * 1\n"))
    with (folder / "tests/test_part_0.py").open("a") as test_file:
        test_file.write("\n\ndef test_negative():\n    assert part.price_1(-1) == 0\n")
    git(folder, "commit", "-qam", "Fix the price of a negative count")


def measure(num_tests: int, python: Path, options: list[str], runs: int) -> tuple[float, Cost, Cost]:
    """Return the median of the paired multiples of pytest's time, and the last costs of pytest and of `checks`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_project(folder, num_tests)
        once([python, "-m", "pytest", "--collect-only"], folder)
        multiples = []
        for _ in range(runs):
            shutil.rmtree(folder / ".git/checks", ignore_errors=True)
            plain = once_with_children([python, "-m", "pytest"], folder)
            checks = once_with_children(
                [BIN / "checks", "run", "--base", "HEAD^", "--python", python, *options], folder
            )
            multiples.append(checks.seconds / (plain.seconds + START_UP_SECONDS))
            print(
                f"{num_tests} tests: pytest {plain.seconds:.1f} s and {plain.megabytes:.0f} MB, "
                f"checks {checks.seconds:.1f} s and {checks.megabytes:.0f} MB, {multiples[-1]:.2f}x",
                flush=True,
            )
    return statistics.median(multiples), plain, checks


def main() -> bool:
    parser = ArgumentParser(description=__doc__, epilog="Other options, such as --all, go to `checks run`.")
    parser.add_argument("python", type=Path, help="a Python that has pytest and coverage.py")
    parser.add_argument("--runs", type=int, default=3)
    arguments, options = parser.parse_known_args()
    compile_checks()

    small, large = (measure(size, arguments.python.absolute(), options, arguments.runs) for size in SIZES)
    small_multiple, small_pytest, small_checks = small
    large_multiple, large_pytest, large_checks = large
    change = large_multiple / small_multiple - 1
    pytest_growth = large_pytest.megabytes / small_pytest.megabytes
    checks_growth = large_checks.megabytes / small_checks.megabytes
    multiples = f"{small_multiple:.2f}x, {large_multiple:.2f}x"
    goals_met = [
        row("multiple of pytest's time at both sizes", multiples, "within 20 %", abs(change) <= MAX_CHANGE_OF_MULTIPLE),
        row("growth of peak memory", f"{checks_growth:.1f}x", f"{pytest_growth:.1f}x", checks_growth <= pytest_growth),
    ]
    return all(goals_met)


if __name__ == "__main__":
    sys.exit(not main())
