"""The paths that Python source mentions, worked out without running it."""

import ast
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Use = Literal["read", "write", "mention", "search", "import"]

# No path holds a NUL, so these cannot be mistaken for a part of one.
UNKNOWN = "\0?"
"""Stands for a part that only the running program knows."""
ANCHOR = "\0/"
"""Starts an absolute path that derives from `__file__`, and so moves with the code."""

_MOST_VALUES = 64
_DEEPEST_ALIAS = 6
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[-0-9.]*[sdif]")
_JOINERS = {"Path", "PurePath", "PosixPath", "join", "joinpath"}
_SAME_PATH = {"str", "fspath", "abspath", "realpath", "normpath", "expanduser", "resolve", "absolute", "as_posix"}
_NOT_ABOUT_FILES = {"print", "info", "debug", "warning", "error", "log", "startswith", "endswith", "split", "replace"}
_WRITER = re.compile(r"^(save|dump|write|to_|export|upload|imwrite|imsave|mkdir|makedirs|touch|remove|unlink|rmtree)")
_WRITER_CLASS = re.compile(r"Writer$|Logger$|FileHandler$|^ModelCheckpoint$|TrainingArguments$")
_READER = re.compile(r"^(load|read|from_|imread|listdir|scandir|iterdir|walk|i?glob|rglob)|_load$|Folder$|Dataset$")
_OUTPUT_NAME = re.compile(r"(^|[_-])(out|outputs?|save|logs?|logging|results?)([_-]|dir|$)|default_root_dir|dirpath")
_PATH_NAME = re.compile(r"dir|path|root|folder|file|data|config")


@dataclass(frozen=True)
class Reference:
    """A path, or with "import" a dotted module name. "search" is a folder that is added to `sys.path`."""

    text: str
    use: Use


def looks_like_path(text: str) -> bool:
    """A bare word such as "data" or "train" is more often a key than a folder."""
    return "/" in text or "." in text


def use_by_name(name: str) -> Use | None:
    """What a variable, keyword or flag with this name does with its value, if it holds a path at all."""
    if _OUTPUT_NAME.search(name.lower()):
        return "write"
    return "mention" if _PATH_NAME.search(name.lower()) else None


def find_references(nodes: Sequence[ast.AST], file: Path, *, is_script: bool) -> set[Reference]:
    """`nodes` is `ast.walk` of the module in `file`."""
    finder = _Finder(nodes, file, is_script)
    return set(finder.visit(nodes[0], None))


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _join(*parts: str) -> str:
    anchored = [index for index, part in enumerate(parts) if part.startswith((ANCHOR, "/"))]
    return "/".join(parts[anchored[-1] if anchored else 0 :])


def _parent(text: str, levels: int = 1) -> str:
    for _ in range(levels):
        text = text.rpartition("/")[0] or "."
    return text


class _Values:
    """The strings that an expression can evaluate to. Scopes are ignored: a name has every value it is given."""

    def __init__(self, nodes: Sequence[ast.AST], file: Path) -> None:
        self._file = f"{ANCHOR}{str(file).lstrip('/')}"
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        self._known: dict[str, list[str]] = {}
        self._depth = 0
        for node in nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    self._assigned[_last_name(target)].append(node.value)
            elif isinstance(node, ast.AnnAssign) and node.value:
                self._assigned[_last_name(node.target)].append(node.value)
            elif isinstance(node, ast.For | ast.comprehension) and isinstance(node.iter, ast.List | ast.Tuple):
                self._assigned[_last_name(node.target)].extend(node.iter.elts)
        self._assigned.pop("", None)

    def of(self, node: ast.AST) -> list[str]:
        match node:
            case ast.Constant(value=str(text)) if "\0" not in text:
                return [text]
            case ast.Name(id="__file__"):
                return [self._file]
            case ast.Attribute(attr="parent"):
                return [text if text == UNKNOWN else _parent(text) for text in self.of(node.value)]
            case ast.Subscript(value=ast.Attribute(attr="parents", value=path), slice=ast.Constant(value=int(index))):
                return [text if text == UNKNOWN else _parent(text, min(index, 64) + 1) for text in self.of(path)]
            case ast.Name() | ast.Attribute():
                return self._of_name(_last_name(node))
            case ast.FormattedValue():
                return self.of(node.value)
            case ast.JoinedStr():
                return ["".join(parts) for parts in self._combinations(node.values)]
            case ast.BinOp(op=ast.Add()):
                return ["".join(parts) for parts in self._combinations([node.left, node.right])]
            case ast.BinOp(op=ast.Div()):
                return [_join(*parts) for parts in self._combinations([node.left, node.right])]
            case ast.BinOp(op=ast.Mod(), left=template) | ast.Call(func=ast.Attribute(attr="format", value=template)):
                return [_PLACEHOLDER.sub(UNKNOWN, text) for text in self.of(template)]
            case ast.IfExp():
                return self.of(node.body) + self.of(node.orelse)
            case ast.BoolOp():
                return [text for value in node.values for text in self.of(value)]
            case ast.Call():
                return self._of_call(node)
        return [UNKNOWN]

    def _of_name(self, name: str) -> list[str]:
        if name not in self._known and self._depth < _DEEPEST_ALIAS:
            self._known[name] = [UNKNOWN]  # For a name that is defined by itself.
            self._depth += 1
            texts = [text for value in self._assigned.get(name, ()) for text in self.of(value)]
            self._depth -= 1
            self._known[name] = list(dict.fromkeys(texts))[:_MOST_VALUES] or [UNKNOWN]
        return self._known.get(name, [UNKNOWN])

    def _of_call(self, call: ast.Call) -> list[str]:
        name = _last_name(call.func)
        owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        if name in ("getcwd", "cwd") or (name == "Path" and not call.args):
            return ["."]
        if name in _JOINERS and not (owner and isinstance(owner[0], ast.Constant)):
            operands = owner + call.args if name == "joinpath" else call.args
            return [_join(*parts) for parts in self._combinations(operands)]
        if name in _SAME_PATH and (call.args or owner):
            return self.of((call.args or owner)[0])
        if name == "dirname" and call.args:
            return [text if text == UNKNOWN else _parent(text) for text in self.of(call.args[0])]
        if name == "with_name" and owner and call.args:
            pairs = self._combinations([owner[0], call.args[0]])
            return [_join(path if path == UNKNOWN else _parent(path), new) for path, new in pairs]
        if name in ("get", "getenv") and len(call.args) == 2:
            return self.of(call.args[1])
        return [UNKNOWN]

    def _combinations(self, nodes: Sequence[ast.AST]) -> Iterator[tuple[str, ...]]:
        return itertools.islice(itertools.product(*(self.of(node) for node in nodes)), _MOST_VALUES)


class _Finder:
    def __init__(self, nodes: Sequence[ast.AST], file: Path, is_script: bool) -> None:
        self._values = _Values(nodes, file)
        # What a script keeps in a variable counts where the variable is used. A module's may be used anywhere.
        loads = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute) and type(node.ctx) is ast.Load)
        self._judged_at_use = {_last_name(node) for node in loads} if is_script else set()

    def visit(self, node: ast.AST, use: Use | None) -> Iterator[Reference]:
        """`use` is what the surrounding code does with this node's value, where that is known."""
        match node:
            case ast.Expr(value=ast.Constant()) | ast.Import() | ast.ImportFrom():
                return
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                name = _last_name(target)
                if isinstance(target, ast.Name) and name in self._judged_at_use and self._paths(value):
                    yield from self._inner_calls(value)
                else:
                    yield from self.visit(value, use_by_name(name))
            case ast.List() | ast.Tuple() | ast.Set():
                for element in node.elts:
                    yield from self.visit(element, use)
            case ast.Dict():
                for key, item in zip(node.keys, node.values, strict=True):
                    yield from self.visit(item, use_by_name(str(key.value)) if isinstance(key, ast.Constant) else None)
            case ast.arguments():
                positional = zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
                for argument, default in (*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)):
                    if default is not None:
                        yield from self.visit(default, use_by_name(argument.arg))
            case ast.expr() if paths := self._paths(node):
                use = use or use_by_name(_last_name(node))
                yield from (Reference(text, use or "mention") for text in paths if use or looks_like_path(text))
                yield from self._inner_calls(node)
            case ast.Call():
                yield from self._call(node)
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from self.visit(child, None)

    def _paths(self, node: ast.AST) -> list[str]:
        return [text for text in self._values.of(node) if text.replace(UNKNOWN, "").strip("/")]

    def _inner_calls(self, node: ast.AST) -> Iterator[Reference]:
        """A path's own parts are not references, but what it calls on the way may read files."""
        if isinstance(node, ast.Call) and not self._paths(node):
            yield from self._call(node)
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._inner_calls(child)

    def _call(self, call: ast.Call) -> Iterator[Reference]:
        name = _last_name(call.func)
        owner = call.func.value if isinstance(call.func, ast.Attribute) else None
        if name in _NOT_ABOUT_FILES:
            for child in ast.iter_child_nodes(call):
                yield from self._inner_calls(child)
            return
        if owner is not None and name in ("glob", "rglob") and call.args and (folders := self._paths(owner)):
            between = "/**/" if name == "rglob" else "/"
            pairs = itertools.product(folders, self._values.of(call.args[0]))
            yield from (Reference(f"{folder}{between}{pattern}", "read") for folder, pattern in pairs)
            return
        use = self._use_by_call(call, name, owner)
        yield from self.visit(call.func if owner is None else owner, use if use in ("read", "write") else None)
        for argument in call.args:
            yield from self.visit(argument, use)
        flags = [text for argument in call.args for text in self._values.of(argument)] if name == "add_argument" else []
        for keyword in call.keywords:
            named = use_by_name(flags[-1] if flags and keyword.arg == "default" else keyword.arg or "")
            yield from self.visit(keyword.value, use if named == "mention" and use else named)

    def _use_by_call(self, call: ast.Call, name: str, owner: ast.expr | None) -> Use | None:
        if name in ("import_module", "__import__"):
            return "import"
        if name == "addsitedir" or (name in ("append", "insert", "extend") and owner and _last_name(owner) == "path"):
            return "search"
        if name in ("open", "File"):
            modes = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
            texts = (text for mode in modes for text in self._values.of(mode))
            return "write" if any(re.fullmatch(r"[wxa][bt+]*(:\w+)?", text) for text in texts) else "read"
        if _WRITER.search(name) or _WRITER_CLASS.search(name):
            return "write"
        return "read" if _READER.search(name) else None


def anchored_path(text: str) -> str | None:
    """The absolute form of a reference that derives from `__file__`."""
    return os.path.normpath(f"/{text.removeprefix(ANCHOR)}") if text.startswith(ANCHOR) else None
