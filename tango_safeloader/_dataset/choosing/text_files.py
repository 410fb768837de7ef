"""Reading the tables and lists that people keep beside their data."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tango_safeloader._dataset.choosing.matching import label, shown
from tango_safeloader._dataset.reading.values import objects
from tango_safeloader._util.errors import InputError, MissingFileError, did_you_mean, printable
from tango_safeloader._util.inputs import import_extra, refuse_url

_DELIMITERS = ",;\t|"
_NO_NUMBER = {"", "na", "n/a", "nan", "null", "none", "#n/a"}
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.ASCII)
_FRACTION = re.compile(r"[+-]?((0|[1-9]\d{0,17})(\.\d*)?|\.\d+|inf)(e[+-]?\d+)?", re.ASCII | re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,.]\d{3})+")


def full_path(path: Any) -> str:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise InputError(f"expected the path of a file; got {path!r}.")
    refuse_url(path)
    if not os.path.isfile(full := os.path.abspath(os.path.expanduser(path))):
        raise MissingFileError(f"There is no file {printable(full, one_line=True)}.")
    return full


def read_list(path: str) -> list[str]:
    """The value on each line that has one."""
    return [line.strip() for line in io.StringIO(_text_of(path), None) if line.strip()]


class Sheet:
    """A table's cells as text, by the name of their column. Case and outer spaces do not count."""

    def __init__(
        self, path: str, columns: dict[str, list[str]], repeated: Any = (), delimiter: str = ","
    ) -> None:
        self.path, self.columns, self._repeated = printable(path, one_line=True), columns, repeated
        self._thousands = ",." if delimiter == ";" else ","
        """The marks that may be for thousands. Semicolons come with decimal commas."""

    @classmethod
    def read(cls, path: str, key: str) -> "Sheet":
        """``key`` names a column that it must have, which shows what separates the cells."""
        is_parquet = path.lower().endswith((".parquet", ".pq"))
        header, cells, delimiter = _read_parquet(path) if is_parquet else _read_delimited(path, key)
        names = list(map(_folded, header))
        repeated = {name for name, count in Counter(names).items() if count > 1}
        sheet = cls(path, dict(zip(names, cells, strict=True)), repeated, delimiter)
        if not sheet.cells(key):
            raise InputError(f"{sheet.path} has a header, and no rows.")
        return sheet

    def only(self, names: list[str]) -> dict[str, list[str]]:
        return {_folded(name): self.cells(name) for name in names}

    def cells(self, name: str) -> list[str]:
        if _folded(name) in self._repeated:
            raise InputError(f"{self.path} has several columns named {name!r}.")
        if _folded(name) not in self.columns:
            hint = did_you_mean(_folded(name), self.columns)
            raise InputError(
                f"{self.path} has no column {name!r}.{hint} It has {shown(self.columns)}."
            )
        return self.columns[_folded(name)]

    def values(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column as numbers if all its cells are, or else as text; and which cells are empty."""
        cells = self.cells(name)
        written = {cell for cell in set(cells) if cell.lower() not in _NO_NUMBER}
        dotted = {cell: _with_point(cell) for cell in written}
        marked = sorted(cell for cell in written if set(cell) & set(self._thousands))
        has_doubt = any("," in cell for cell in marked) or len(marked) < len(written)
        if marked and has_doubt and all(map(_THOUSANDS.fullmatch, marked)):
            raise InputError(
                f"the column {name!r} of {self.path} has {shown(marked)}, where the mark may be "
                "for thousands or for a fraction. Save it with commas between the cells, a decimal "
                "point, and no other mark."
            )
        numbers: dict[str, Any] = {}
        if written and {cell.lower() for cell in written} <= {"true", "false"}:
            numbers = {cell: cell.lower() == "true" for cell in written}
        elif written and all(map(_WHOLE.fullmatch, dotted.values())):
            numbers = {cell: int(text) for cell, text in dotted.items()}
        elif written and all(map(_FRACTION.fullmatch, dotted.values())):
            numbers = {cell: float(text) for cell, text in dotted.items()}
        if not numbers:
            return objects(cells), np.array([not cell for cell in cells])
        gap = np.nan if float in set(map(type, numbers.values())) else False
        is_empty = np.array([cell not in numbers for cell in cells])
        return np.array([numbers.get(cell, gap) for cell in cells]), is_empty


def is_number(cell: str) -> bool:
    return bool(_FRACTION.fullmatch(_with_point(cell)))


def _with_point(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace(",", ".").replace("\N{MINUS SIGN}", "-")


def _folded(name: str) -> str:
    return name.strip().casefold()


def _text_of(path: str) -> str:
    try:
        return unicodedata.normalize("NFC", Path(path).read_bytes().decode("utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        cure = " Save it as text in UTF-8." * isinstance(error, ValueError)
        raise InputError(f"Cannot read {printable(path, one_line=True)}: {error}.{cure}") from None


def _read_delimited(path: str, key: str) -> tuple[list[str], list[list[str]], str]:
    text, where = _text_of(path), printable(path, one_line=True)
    top = next((line for line in io.StringIO(text, None) if line.strip(_DELIMITERS + " \n")), "")

    def suits(delimiter: str) -> tuple[bool, int]:
        with suppress(csv.Error):
            names = next(csv.reader([top], delimiter=delimiter, skipinitialspace=True), [])
            return _folded(key) in map(_folded, names), len(names)
        return False, 0

    delimiter = max(_DELIMITERS, key=suits)
    reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[str]] = []
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            width = len(rows[0]) if rows else len(cells)
            if any(cells) and (len(cells) < width or any(cells[width:])):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {width}")
            if any(cells):
                rows.append(cells[:width])
    except csv.Error as error:
        raise InputError(f"Cannot read line {reader.line_num:,} of {where}: {error}.") from None
    if not rows:
        raise InputError(f"{where} is empty.")
    return rows[0], [[row[n] for row in rows[1:]] for n in range(len(rows[0]))], delimiter


def _read_parquet(path: str) -> tuple[list[str], list[list[str]], str]:
    parquet = import_extra("pyarrow.parquet", "tables", "A Parquet table")
    try:
        table = parquet.ParquetFile(path).read(use_threads=False)  # Threads would hang a fork.
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {printable(path, one_line=True)}: {error}") from None

    def cells(column: Any) -> list[str]:
        number = {"float": np.float32, "halffloat": np.float16, "double": float}.get(
            str(column.type)
        )
        values = column.to_pylist()
        return [str(number(v)) if number and v is not None else label(v).strip() for v in values]

    flat = [number for number, column in enumerate(table.columns) if not column.type.num_fields]
    return [table.column_names[n] for n in flat], [cells(table.column(n)) for n in flat], ","
