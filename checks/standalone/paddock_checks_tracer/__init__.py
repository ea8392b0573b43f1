"""The *change tracer*, which records coverage of the changed functions only, and leaves all other code at full speed.

coverage.py installs a trace function, which slows every line of pytest and of the project. This package records the
same *arcs*, which are pairs of lines that ran one after the other, for just the code objects that hold a changed line.
coverage.py later analyses those arcs as if it had recorded them itself.

- `recording.py` collects the arcs, and writes them to a file.
- `monitoring.py` observes them with `sys.monitoring`, on Python 3.12 and later.
- `probes.py` observes them on Python 3.11, by adding instructions to the bytecode that `assembler.py` reads and writes.
- `start.py` chooses between the two, and falls back on coverage.py for code that neither can observe.

The package runs on the project's Python, which may be as old as 3.8, in pytest's processes and their forks. A program
that a test starts may not have this package on its import path, so coverage.py itself measures such programs.
"""
