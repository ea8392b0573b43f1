"""Reports shadowed imports, and the extension modules that the tests imported.

An import is *shadowed* if the tests get another copy of a source file than the one in the tree under test, so that
their results say nothing about that file. The other copy may be an old installed version. In a run on a copy of the
working tree, it may also be the working tree's own file, to which an editable install leads.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from os.path import realpath  # imported by name, since tests may monkeypatch `os.path`
from pathlib import Path
from types import ModuleType
from typing import Any

from .event_writer import EventWriter
from .protocol import Event, PluginConfig

_EXTENSION_SUFFIXES = (".so", ".pyd")


class ImportWatcher:
    def __init__(self, config: PluginConfig, events: EventWriter) -> None:
        self._config = config
        self._events = events
        self._watched_file_names = tuple(path.rpartition("/")[2] for path in config.watched_modules)
        # In a run on a copy, this has the repository path of each watched file by its real path in the working tree.
        self._working_tree_files: dict[str, str] = {}
        if config.original_top:
            for path in config.watched_modules:
                self._working_tree_files[realpath(Path(config.original_top, path))] = path
        if self._working_tree_files:
            sys.addaudithook(self._on_audit_event)

    def _on_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        """Notice that the working tree's code runs, even if it leaves nothing in `sys.modules` or runs in a fork."""
        if event == "exec":
            with suppress(Exception):  # an exception that left an audit hook would be raised in the test
                self._report_if_in_working_tree(args[0].co_filename)

    def _report_if_in_working_tree(self, executed_file: str) -> None:
        if not executed_file.endswith(self._watched_file_names):
            return
        real_file = realpath(executed_file)
        path = self._working_tree_files.get(real_file)
        if path is not None:
            self._events.emit_from_any_process(
                Event.SHADOWED_IMPORT,
                expected_file=realpath(Path(self._config.repository_top, path)),
                imported_file=real_file,
                module=self._config.watched_modules[path] or Path(path).stem,
            )

    def pytest_sessionfinish(self) -> None:
        module_files = _imported_module_files()
        extensions = {name: file for name, file in module_files.items() if file.endswith(_EXTENSION_SUFFIXES)}
        self._events.emit(Event.EXTENSION_MODULES, files=extensions)
        if self._config.watched_modules:
            self._report_shadowed_imports(module_files)

    def _report_shadowed_imports(self, module_files: dict[str, str]) -> None:
        # Resolving the path of every module would be slow, so this takes only those that could be a watched file.
        module_of_real_file = {}
        for name, file in module_files.items():
            if file.endswith(".py") and (file.endswith(self._watched_file_names) or os.path.islink(file)):  # noqa: PTH114
                module_of_real_file[realpath(file)] = name

        for path, module in self._config.watched_modules.items():
            expected_file = realpath(Path(self._config.repository_top, path))
            if self._config.original_top:
                working_tree_file = realpath(Path(self._config.original_top, path))
                if working_tree_file in module_of_real_file:
                    self._report(module_of_real_file[working_tree_file], expected_file, working_tree_file)
                    continue
            if module is None or expected_file in module_of_real_file:
                continue
            # An installed copy with the same content is harmless, since the tests did run this version of the code.
            if module in module_of_real_file.values() and _contents_differ(module_files[module], expected_file):
                self._report(module, expected_file, module_files[module])

    def _report(self, module: str, expected_file: str, imported_file: str) -> None:
        self._events.emit(
            Event.SHADOWED_IMPORT, module=module, expected_file=expected_file, imported_file=imported_file
        )


def _imported_module_files() -> dict[str, str]:
    """Return the file of each imported module that has one, by the module's name."""
    files = {}
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):  # cffi's libraries pass `isinstance`, but are not modules
            continue
        namespace = object.__getattribute__(module, "__dict__")  # ordinary attribute access would load a lazy module
        if namespace.get("__file__"):
            files[str(namespace.get("__name__"))] = str(namespace["__file__"])
    return files


def _contents_differ(first_file: str, second_file: str) -> bool:
    """Return whether both files can be read and hold different bytes."""
    try:
        return Path(first_file).read_bytes() != Path(second_file).read_bytes()
    except OSError:
        return False
