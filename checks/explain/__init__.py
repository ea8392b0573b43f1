"""Explains why a CI job failed, from its log. The entry point is `explain_log.py`.

`log/` turns the bytes of a log into plain lines, `causes/` picks the line that shows the cause, `secrets.py` masks
what must not be quoted, and `render.py` formats the result.
"""
