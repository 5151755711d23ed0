"""Where a script is: the calls that have led here, and the turn that each loop around them is in."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from types import FrameType

# Their calls and loops say nothing of the script, and differ between two executions of it.
_RUNNERS = {"cumulus", "lightning_cumulus", "lightning", "pytorch_lightning", "IPython", "ipykernel", "tornado"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class ScriptPlace:
    """Both are empty where the script's source is not on the stack, as in another thread."""

    calls: list[object]
    loop_variables: list[tuple[str, object]]


def current_place() -> ScriptPlace:
    place = ScriptPlace([], [])
    for frame in _script_frames():
        lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
        if 0 < frame.f_lineno <= len(lines):
            # By its text, since an edit further up changes a line's number.
            *earlier, text = (line.strip() for line in lines[: frame.f_lineno])
            place.calls.append([frame.f_code.co_name, text, earlier.count(text)])
            place.loop_variables.extend(_loop_variables(frame, "".join(lines)))
    return place


def _script_frames() -> Iterator[FrameType]:
    """From the outermost."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    script, has_begun = PurePath(sys.argv[0] if sys.argv else "").name, False
    for frame in reversed(frames):
        has_begun |= PurePath(frame.f_code.co_filename).name == script
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if has_begun and (package == "__main__" or not (package in _RUNNERS or package in sys.stdlib_module_names)):
            yield frame


def _loop_variables(frame: FrameType, source: str) -> Iterator[tuple[str, object]]:
    variables = dict(frame.f_locals)
    for loop in _loops(source):
        if not frame.f_code.co_firstlineno <= loop.lineno <= frame.f_lineno <= (loop.end_lineno or 0):
            continue
        if isinstance(loop, ast.While):
            # It names no variable, so the counters and names that its body sets stand for one.
            names = [name for name in _assigned(loop) if isinstance(variables.get(name), int | str)]
        elif isinstance(loop, ast.For) and frame.f_lineno <= (loop.iter.end_lineno or 0):
            continue  # It has not begun, and its variables are left over from another loop.
        else:
            heads = [loop] if isinstance(loop, ast.For) else getattr(loop, "generators", [])
            names = [name for head in heads for name in _assigned(head.target)]
        yield from ((name, variables[name]) for name in names if name in variables)


@lru_cache(maxsize=32)
def _loops(source: str) -> list[ast.stmt | ast.expr]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # The file has been edited since it was loaded.
        return []
    return [node for node in nodes if isinstance(node, (ast.For, ast.While, *_COMPREHENSIONS))]


def _assigned(tree: ast.AST) -> list[str]:
    return sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store})
