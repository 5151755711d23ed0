"""The variables of the script's functions that are running now, and the attributes of its own objects among them."""

import ctypes
import dis
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

_INSTALLED = ("site-packages", "dist-packages")
_DEEPEST = 3


class ScriptFrames:
    def __init__(self, caller: FrameType) -> None:
        """The package of `caller` is the script's even if it is installed."""
        self._package = _package_of(caller.f_globals.get("__name__"))
        self._looping = caller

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
        yield found | self._attributes(found)
        if sys.version_info < (3, 13):  # Until then a function's `f_locals` is a copy, which the frame keeps.
            for frame, variables in held:
                if variables is not None:
                    if writing:
                        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
                    variables.clear()  # Or it would hold this step's tensors on the GPU.

    def loop_begins(self) -> None:
        self._looping = next(self._frames(), self._looping)

    def has_left_by_break(self) -> bool:
        """While the script drops its loop's iterator. `break` and `return` do so by an instruction, and errors not."""
        frame = self._looping
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        return frame is next(self._frames(), None) and instruction in ("POP_TOP", "POP_ITER")

    def _attributes(self, variables: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Of the script's own objects in those, and of the ones in them. A library's model may hold such too."""
        found, seen, level = dict[str, dict[str, Any]](), set[int](), variables
        for _ in range(_DEEPEST):
            held = [(f"{place}.{name}", value) for place, values in level.items() for name, value in values.items()]
            level = {}
            for path, value in held:
                for name, part in value.named_modules(prefix=path) if isinstance(value, Module) else [(path, value)]:
                    if id(part) not in seen and self._is_own_object(part):
                        seen.add(id(part))
                        level[name] = vars(part)
            found |= level
        return found

    def _frames(self) -> Iterator[FrameType]:
        """From the innermost. Of a function that is running twice, only that one."""
        frame, seen = inspect.currentframe(), set()
        while frame := frame and frame.f_back:
            name = (frame.f_globals.get("__name__"), frame.f_code.co_name)
            if name not in seen and self._is_own(name[0], frame.f_code.co_filename):
                seen.add(name)
                yield frame

    def _is_own_object(self, value: object) -> bool:
        """Such as a meter, a layer or the script's trainer. What a loader holds is saved with it."""
        if (kind := type(value)) in (SimpleNamespace, Namespace):
            return True
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        is_saved = issubclass(kind, type | torch.utils.data.Dataset | torch.utils.data.Sampler)
        return not is_saved and self._is_own(kind.__module__, file) and hasattr(value, "__dict__")

    def _is_own(self, module: object, file: str) -> bool:
        package = _package_of(module)
        if package in (self._package, "__main__", "__mp_main__"):
            return True
        is_library = package in sys.stdlib_module_names or any(folder in file for folder in _INSTALLED)
        return bool(module and file) and not is_library and package != "cumulus"


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]
