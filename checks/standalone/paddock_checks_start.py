"""`python -m pytest`, with less time spent on collecting garbage.

Importing pytest makes many objects and no garbage. Frozen, they cost nothing in any later collection, of which pytest
makes several as it ends.
"""

import gc
import runpy

if __name__ == "__main__":
    collecting = gc.isenabled()
    gc.disable()
    __import__("paddock_checks_plugin")  # before pytest's import hook, which is slow to compile it
    gc.freeze()
    if collecting:
        gc.enable()
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)
