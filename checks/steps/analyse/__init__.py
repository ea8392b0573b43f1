"""The `analyse` step finds defects that the change introduces, without running the code.

It has two halves. `tools.py` runs ruff, ty and the tools that the policy adds, and keeps the diagnostics that are new.
`builtin_rules.py` applies the rules that only read Python's syntax tree. "The base" is the project at the merge base,
before the change, and "the head" is the project with the change.
"""
