"""Tables of workloads and of profiles: read as people save them, and written so that a spreadsheet runs no cell."""

import csv
import difflib
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any

from cumulus.errors import CumulusError, InputError
from cumulus.text.documents import json_documents, yaml_documents
from cumulus.text.user_files import read_user_text
from cumulus.units import MIB
from cumulus_predictor.commands.columns import USUAL_NAMES
from cumulus_predictor.kinds.workload import SETTINGS

MOST_ROWS = 1_000_000
MOST_COLUMNS = 1_000
MOST_TITLE_ROWS = 50

_DELIMITERS = ",;\t|"
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 10, 2_000
_BLANKS = frozenset(("", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "\u2013", "\u2014"))
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_SCIENTIFIC = re.compile(r"\d([.,]\d{1,20})?[eE]\+?\d\d?")
_MARKDOWN_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
# A spreadsheet would run these as a formula, or turn them into a number (version 2.10 into 2.1). An apostrophe in
# front keeps them text, and so a cell that starts with one gets another.
_NOT_TEXT = re.compile(r"[\t\r\n']|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|\d+(\.\d+)?([eE]\d+)?$")


@dataclass(frozen=True)
class Row:
    place: str
    """Such as "line 7" or "entry 3"."""
    values: dict[str, Any]
    """The cells that are filled, by their column's proper name."""
    problem: str | None = None
    ignored: tuple[str, ...] = ()
    """The other columns in which it has something, as they are written."""


class Table:
    """A CSV, JSON or YAML file. Of its columns, only `columns` are read, and one of `essential` must be there."""

    def __init__(self, path: Path, columns: Iterable[str], essential: Collection[str], limit_bytes: int) -> None:
        self.path, self._essential = path, essential
        self._proper = {_key(name): name for name in columns}
        usual = {_key(other): name for name in self._proper.values() for other in USUAL_NAMES.get(name, "").split()}
        self._columns = usual | self._proper
        self._names: dict[str, str | None] = {}
        if path.suffix.lower() in _SPREADSHEETS:
            raise InputError("file", str(path), "is a workbook", "Save it as CSV.")
        self._text = _MARKDOWN_FENCE.sub("", read_user_text(path, limit_bytes=limit_bytes))

    def __iter__(self) -> Iterator[Row]:
        suffix = self.path.suffix.lower()
        if suffix in (".yaml", ".yml"):
            rows = self._entries(yaml_documents(self._text, self.path))
        elif suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(self._text):
            rows = self._entries(json_documents(self._text, self.path))
        else:
            rows = self._lines()
        yield from islice(rows, MOST_ROWS)
        if next(rows, None):
            raise InputError("file", str(self.path), f"has over {MOST_ROWS:,} rows", "Split it.")

    def misspellings(self) -> dict[str, str]:
        """After reading: each ignored column that resembles one which the table lacks."""
        absent = {key: name for key, name in self._proper.items() if name not in self._names.values()}
        ignored = [written for written, name in self._names.items() if name is None][:MOST_COLUMNS]
        nearest = {written: difflib.get_close_matches(_key(written[:100]), absent, 1, 0.8) for written in ignored}
        return {written: absent[keys[0]] for written, keys in nearest.items() if keys}

    def _name(self, written: str) -> str | None:
        if written not in self._names:
            self._names[written] = self._columns.get(_key(written))
        return self._names[written]

    def _named(self, header: list[str]) -> list[str | None]:
        """Beside a column's proper name, another name for it is ignored."""
        keys = [_key(written) for written in header]
        proper = {self._proper.get(key) for key in keys}
        names = zip(keys, map(self._name, header), strict=True)
        return [None if name in proper and key not in self._proper else name for key, name in names]

    def _entries(self, documents: Iterable[Any]) -> Iterator[Row]:
        entries = (entry for document in documents for entry in self._listed(document))
        for number, entry in enumerate(entries, start=1):
            place = f"entry {number}"
            if not isinstance(entry, dict):
                yield Row(place, {}, "It is not a set of `name: value` pairs.")
                continue
            names = self._named(header := list(map(str, entry)))
            twice = _repeated([name for name in names if name])
            yield _row(
                place, zip(header, names, entry.values(), strict=True), twice and f"It gives {twice} twice. Keep one."
            )

    def _listed(self, document: Any) -> list[Any]:
        """A list may stand alone, or under one name such as `workloads`."""
        if isinstance(document, dict) and not any(self._name(str(key)) in self._essential for key in document):
            lists = [value for value in document.values() if isinstance(value, list)]
            if len(lists) == 1 and not any(self._name(str(key)) for key in document):
                return lists[0]
        return document if isinstance(document, list) else [document]

    def _lines(self) -> Iterator[Row]:
        lines = self._text.split("\n")
        start, candidates = self._header(lines)
        delimiter = _delimiter(lines[start : start + _SAMPLED_LINES], candidates)
        records = self._records(lines, start, delimiter)
        _, header = next(records)
        names = self._named(header)
        if not any(name in self._essential for name in names):
            raise self._no_header()
        if twice := _repeated([name for name in names if name]):
            spellings = " and ".join(repr(cell) for cell, name in zip(header, names, strict=True) if name == twice)
            raise InputError("column", twice, f"is in {self.path} twice", f"Keep one of {spellings}.")
        for number, cells in records:
            if not any(map(str.strip, cells)) or cells == header or cells[0].startswith("# "):
                continue
            problem = None
            if any(map(str.strip, cells[len(header) :])):
                fix = f"Put quotes around a value that contains {delimiter!r}."
                problem = f"It has {len(cells)} cells, and the header has {len(header)}. {fix}"
            elif len(cells) < len(header) and any(names[len(cells) :]):
                problem = f"It has {len(cells)} cells, and the header has {len(header)}. Add the empty ones."
            yield _row(f"line {number}", zip(header, names, map(_from_cell, cells), strict=False), problem)

    def _header(self, lines: list[str]) -> tuple[int, list[str]]:
        """The line that names the most known columns, since a title may come first, and the marks that may part it."""
        headers = []
        for index, line in enumerate(lines[: MOST_TITLE_ROWS + 1]):
            if max(map(line.count, _DELIMITERS)) > MOST_COLUMNS:
                raise InputError("file", str(self.path), f"has over {MOST_COLUMNS:,} columns", "Remove some.")
            known = {mark: {self._columns.get(_key(cell[:100])) for cell in line.split(mark)} for mark in _DELIMITERS}
            if marks := [mark for mark, names in known.items() if not names.isdisjoint(self._essential)]:
                headers.append((max(len(known[mark] - {None}) for mark in marks), -index, marks))
        if not headers:
            raise self._no_header()
        _, index, marks = max(headers)
        return -index, [mark for mark in marks if mark in lines[-index]] or [","]

    def _no_header(self) -> InputError:
        problem = f"has no header with a {next(iter(self._essential))!r} column"
        return InputError("file", str(self.path), problem, f"Name the columns within {MOST_TITLE_ROWS} lines.")

    def _records(self, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), 16 * MIB))  # A cell may hold a model's config.
        reader = csv.reader((f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True)
        first = start
        try:
            for cells in reader:
                if (last := start + reader.line_num) > first + 1:
                    # A stray quote would swallow the rows after it without a word.
                    spanned = io.StringIO("\n".join(lines[first:last]))
                    list(csv.reader(spanned, delimiter=delimiter, skipinitialspace=True, strict=True))
                yield first + 1, cells
                first = last
        except csv.Error as error:
            raise CumulusError(
                f"{self.path}, line {first + 1}, is not valid CSV ({error}). Check its quotes."
            ) from None


def _row(place: str, cells: Iterable[tuple[str, str | None, Any]], problem: str | None) -> Row:
    """From each cell's column as it is written, that column's proper name if it has one, and the value."""
    known, others = [], []
    for written, name, value in cells:
        if name:
            known.append((name, value))
        elif written.strip():
            others.append((written.strip(), value))
    return Row(place, _filled(known), problem, tuple(_filled(others)))


def _delimiter(lines: list[str], candidates: list[str]) -> str:
    from clevercsv import Detector

    sample = "\n".join(line[:_SAMPLED_CHARACTERS] for line in lines).replace("\0", "")  # It raises on a NUL.
    dialect = Detector().detect(sample, candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def write_csv(stream: IO[str], columns: list[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Text is always quoted, so that it stays one cell whichever delimiter the spreadsheet expects."""
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_to_cell(row.get(name)) for name in columns] for row in rows)


def _to_cell(value: object) -> object:
    if isinstance(value, bool | dict | list):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.match(value) else value


def _from_cell(cell: str) -> str:
    if _SCIENTIFIC.fullmatch(cell) and (number := Decimal(cell.replace(",", "."))) == int(number):
        return str(int(number))
    return cell[1:] if cell.startswith("'") and _NOT_TEXT.match(cell, 1) else cell


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _repeated(names: list[str]) -> str | None:
    return next(name for name in names if names.count(name) > 1) if len(set(names)) < len(names) else None


def _filled(cells: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Without what stands for an empty cell. "none" counts as a value where it is one of the choices."""
    values = {}
    for name, value in cells:
        if isinstance(value, str):
            value = value.strip()
            if value.lower() in _BLANKS and not (name in SETTINGS and value.lower() in SETTINGS[name].choices):
                continue
        if value is not None and value == value:  # NaN is how pandas writes a gap.
            values[name] = value
    return values
