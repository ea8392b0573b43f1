# The tools come from the environment that `make` installs, so their versions are those of constraints.txt.
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: checks
        name: checks run
        entry: .venv/bin/checks run
        language: system
        stages: [pre-push]
        pass_filenames: false
        always_run: true
        verbose: true
