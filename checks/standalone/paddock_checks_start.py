"""Does what `python -m pytest` does, but spends less time on garbage collection.

Importing pytest creates many objects and no garbage. `gc.freeze` hides those objects from every later collection, of
which pytest makes several as it ends. This script runs on the project's Python, which may be as old as 3.8.
"""

import gc
import runpy

if __name__ == "__main__":
    gc_was_enabled = gc.isenabled()
    gc.disable()
    # This imports pytest too. The plugin is imported now because pytest's import hook would compile it more slowly.
    __import__("paddock_checks_plugin.hooks")
    gc.freeze()
    if gc_was_enabled:
        gc.enable()
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)
