"""The CI status of a pull request: every job of every CI system, and why the failed jobs failed.

GitHub has two ways to report a job on a commit. GitHub Actions and other Apps create check runs, and older systems
such as Jenkins set commit statuses. This package turns both into one type, `Job`.
"""
