"""A default `checks run` on a small fix, after one whole run on its base, beside plain pytest on the first fix.

Usage: warm_fix.py CLONE PYTHON COMMIT...
"""

import statistics
import sys
import tempfile
from pathlib import Path

from timing import BIN, compile_checks, git, once, row


def main(origin: str, python: str, *commits: str) -> bool:
    compile_checks()
    run, seconds, plain = [BIN / "checks", "run", "--at-risk", "--python", Path(python).absolute()], [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder)
        git(clone, "clone", "-q", Path(origin).absolute(), ".")
        for commit in commits:
            git(clone, "checkout", "-q", f"{commit}^")
            once([*run, "--base", "HEAD", "--all", "--skip", "analyse,proof,mutants"], clone)
            git(clone, "checkout", "-q", commit)
            seconds.append(once([*run, "--base", "HEAD^", "--title", "Fix it"], clone).seconds)
            plain = (
                plain
                or once([run[-1], "-m", "pytest", "-o", "pythonpath=src", "-p", "no:cacheprovider"], clone).seconds
            )
            print(f"{commit:.7}: {seconds[-1]:.1f} s, {seconds[-1] / plain:.1f}x plain pytest", flush=True)
    typical = statistics.median(seconds)
    return row("checks run on a fix, median", f"{typical:.1f} s", "15 s", typical < 15)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]) if sys.argv[3:] else __doc__)
