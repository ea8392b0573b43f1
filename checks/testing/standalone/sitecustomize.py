"""Starts coverage in every Python process, where coverage.py is too old (before 7.13) to do that itself."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

with suppress(ImportError):  # a test may start some other Python
    import_module("coverage").process_startup()

# Step aside for the `sitecustomize` that this one hides.
_path, _this = sys.path[:], sys.modules.pop(__name__)
sys.path[:] = [folder for folder in _path if Path(folder) != Path(__file__).parent]
try:
    import_module(__name__)
except ImportError:
    sys.modules[__name__] = _this
finally:
    sys.path[:0] = [folder for folder in _path if Path(folder) == Path(__file__).parent]
