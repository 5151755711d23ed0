"""The variables of the script's functions that are running now, and the attributes of its own objects among them."""

import ctypes
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

_INSTALLED = ("site-packages", "dist-packages")


class ScriptFrames:
    def __init__(self, caller: FrameType) -> None:
        """The package of `caller` is the script's even if it is installed."""
        self._package = _package_of(caller.f_globals.get("__name__"))

    @contextmanager
    def namespaces(self, *, writing: bool = False) -> Iterator[dict[str, dict[str, Any]]]:
        """By names that hold in every attempt. With `writing`, what the block puts in them reaches the script."""
        frames, found = list(self._frames()), {}
        for frame in frames:
            module = frame.f_globals["__name__"]
            found[module] = frame.f_globals
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                found[f"{module}.{frame.f_code.co_name}()"] = frame.f_locals
        held = [(frame, found.get(f"{frame.f_globals['__name__']}.{frame.f_code.co_name}()")) for frame in frames]
        owners = {id(value): (f"{place}.{name}", value) for place in found for name, value in found[place].items()}
        yield found | {name: vars(value) for name, value in owners.values() if self._is_own_object(value)}
        if sys.version_info < (3, 13):  # Until then a function's `f_locals` is a copy, which the frame keeps.
            for frame, variables in held:
                if variables is not None:
                    if writing:
                        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
                    variables.clear()  # Or it would hold this step's tensors on the GPU.

    def _frames(self) -> Iterator[FrameType]:
        """From the innermost. Of a function that is running twice, only that one."""
        frame, seen = inspect.currentframe(), set()
        while frame := frame and frame.f_back:
            name = (frame.f_globals.get("__name__"), frame.f_code.co_name)
            if name not in seen and self._is_own(name[0], frame.f_code.co_filename):
                seen.add(name)
                yield frame

    def _is_own_object(self, value: object) -> bool:
        """Such as a meter, or the script's trainer. What loaders and modules hold is saved with them."""
        kind = type(value)
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_saved = issubclass(kind, type | torch.nn.Module | torch.utils.data.Dataset | torch.utils.data.Sampler)
        return not is_saved and self._is_own(kind.__module__, file) and hasattr(value, "__dict__")

    def _is_own(self, module: object, file: str) -> bool:
        package = _package_of(module)
        if package in (self._package, "__main__", "__mp_main__"):
            return True
        is_library = package in sys.stdlib_module_names or any(folder in file for folder in _INSTALLED)
        return bool(module and file) and not is_library and package != "cumulus"


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]
