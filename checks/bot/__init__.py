"""The GitHub bot, which posts the verdict on a pull request. Start reading at `reconcile.py`.

The bot holds a token that can write, so it never runs a pull request's code. CI jobs without such a token run the
tests and upload their reports, and the bot judges those reports under the base branch's policy. The bot has no
database: what it needs to remember is stored in one of its own comments (see `state.py`).
"""
