"""The `compare` step finds an input on which two versions of the project differ, and writes a test from it.

The method is differential fuzzing. An input is a *program*: a few statements that end in an expression, like a test
without its assertion. Each program borrows the imports and fixtures of an existing test, which is called its *host*.
"The head" is the working tree. "The base" is the version to tell it from: the merge base, or a surviving mutant.

- `changed_code.py` and `host_choice.py` decide which functions to watch and which tests to start from.
- `inputs/` makes the first programs, the *seeds*, and varies them.
- `search/` runs programs on both versions, and shrinks and confirms those that differ.
- `writing/` turns a difference into a test, verifies that test, and makes the patch.
- `experiment.py` joins these, and `step.py` decides when they run and what is reported.

standalone/paddock_checks_plugin/compare/ is the part that runs inside the project's pytest.
"""
