"""Decides why a job failed, from the lines of its log. The entry point is `diagnosis.py`."""
