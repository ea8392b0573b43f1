"""Runs pytest on the project's interpreter, optionally under coverage.py or in a sandbox.

A `PytestInvocation` says what to run. `run_pytest` runs it and returns a `PytestResult`. `VariantRunner` does the same
on an edited copy of the working tree. The code that runs inside pytest is in `checks/standalone/`.
"""
