"""The pytest plugin through which `checks` controls and observes a test run.

`checks` copies this package to a temporary folder on the import path of the project's Python. It must therefore work
on Python 3.8, and may import only pytest, coverage.py, the standard library and its own modules.

`protocol` describes the plugin's input and output. `hooks` is the module that pytest loads.
"""
