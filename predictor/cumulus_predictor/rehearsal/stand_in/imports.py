"""Acting just before or after the script imports a module, without importing it ourselves."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

Action = Callable[[ModuleType], object]


def around_import(name: str, *, before: Action = lambda _: None, after: Action = lambda _: None) -> None:
    """If the module is already there, only `after` is called."""
    if name in sys.modules:
        after(sys.modules[name])
    sys.meta_path.insert(0, _Watcher(name, before, after))


class _Watcher:
    def __init__(self, name: str, before: Action, after: Action) -> None:
        self._name, self._before, self._after = name, before, after
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_between(module: ModuleType) -> None:
                self._before(module)
                execute(module)
                self._after(module)

            spec.loader.exec_module = execute_between  # type: ignore[method-assign]
        return spec
