"""The steps of a run. Each step is a folder here; docs/contributing.md shows how to add one.

- `step.py` defines `STEP`, which implements the protocol in `protocol.py`.
- `rules.py` defines `RULES`, the kinds of finding that the step reports.
- `messages.en.toml` and `messages.zh.toml` hold the sentences of those findings.
- `policy.py`, if the step is configurable, defines a subclass of `PolicyKeys`.
"""

# The steps run in this order, so a step can use the results of the steps before it.
STEP_NAMES = (
    "lint",
    "requirements",
    "analyse",
    "build",
    "tests",
    "commands",
    "coverage",
    "proof",
    "mutants",
    "compare",
    "measure",
    "assist",
)
