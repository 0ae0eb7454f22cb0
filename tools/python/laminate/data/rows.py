"""Reads a file's rows, a few at a time: JSON, CSV or Parquet, or one plain text."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from laminate.data.files import FORMATS, suffix_of
from laminate.report import BadRow, Refusal, Report, printable

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place
BLOCK = 1 << 15  # characters of plain text that are read at once
SURROGATE = re.compile("[\ud800-\udfff]")  # what an undecodable byte becomes, and half of a character too
BOM = "\ufeff"  # which starts a line where files were joined
JSON_LAYOUT = "the file must be one array of objects, or have one object on each line"


class CountedFile(io.FileIO):
    def __init__(self, path: Path, count: Callable[[int], object]) -> None:
        super().__init__(path)
        self.count = count

    def readinto(self, buffer: Any) -> int:  # noqa: ANN401  # any writable buffer
        size = super().readinto(buffer)
        self.count(size)
        return size


def open_zstd(file: IO[bytes]) -> Any:  # noqa: ANN401  # pyarrow has no types
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": open_zstd,
}


def decode(file: io.BufferedReader, path: Path) -> io.TextIOWrapper:
    """A byte that is not UTF-8 becomes a surrogate, so that a reader can say on which line it is."""
    start = file.peek()
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return io.TextIOWrapper(file, "utf-16")
    if start.count(0) > 1 + len(start) // 100:
        raise Refusal(f"{path} is not UTF-8 text: it has many NUL bytes, as binary files and UTF-16 with no mark do")
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Adds the file's name to the errors of decompressing and decoding it."""
    try:
        yield
    except (OSError, EOFError, UnicodeError, RecursionError, lzma.LZMAError, zlib.error) as error:
        raise Refusal(f"cannot read {path}: {printable(error)}") from None


def starts_like_json(text: str) -> bool:
    """Prose that only opens with an object does not."""
    if not re.match(r'[\s\[]*\{\s*"[^"]*"\s*:', text := text.lstrip()):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except ValueError:  # it is damaged, or longer than `text`
        return True
    return text[end:].lstrip()[:1] in ("", "{", "[", ",", BOM)


def expect_prose(start: str, path: Path, report: Report) -> None:
    """A table must not pass unnoticed for one document. Any unknown extension says that it is one; a pipe does not."""
    is_csv = any(FORMATS.get(suffix.lower()) == "csv" for suffix in path.suffixes)
    if kind := "json" if starts_like_json(start) else "csv" if is_csv else None:
        advice = f"say which with --format {kind} or --format text"
        if not suffix_of(path):
            raise Refusal(f"{path} may be {kind.upper()} or plain text; {advice}")
        report.note(f"read {{}} files as plain text that may be {kind.upper()}; {advice}", str(path))


def plain_text(text: IO[str], path: Path, report: Report, *, is_stated: bool) -> Iterator[str]:
    line = 1
    with reading(path):
        block = text.read(BLOCK)
        if not is_stated:
            expect_prose(block, path, report)
        while block:
            if bad := SURROGATE.search(block):
                line += block.count("\n", 0, bad.start())
                raise Refusal(f"{path}:{line} is not UTF-8 text")
            line += block.count("\n")
            yield block
            block = text.read(BLOCK)


def expect_utf8(text: str) -> None:
    if SURROGATE.search(text):
        raise BadRow("is not UTF-8 text")


def expect_whole_characters(value: object) -> None:
    """JSON's escapes can spell half of one."""
    if SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise BadRow("has half of a character, such as an emoji that was cut in two")


def checked(value: object) -> Row:
    if not isinstance(value, dict):
        raise BadRow("must be an object")
    expect_whole_characters(value)
    return value


def json_lines(lines: Iterable[tuple[int, str]], path: Path, report: Report) -> Rows:
    for number, marked in lines:
        if not (line := marked.lstrip(BOM)).strip():
            continue
        with report.row(place := f"{path}:{number}"):
            expect_utf8(line)
            try:
                value = json.loads(line)
            except ValueError as error:
                is_open = getattr(error, "pos", 0) >= len(line.rstrip())
                why = f"{getattr(error, 'msg', error)}{f'; {JSON_LAYOUT}' * is_open}"
                raise BadRow(f"is not a line of JSON: {why}") from None
            yield place, checked(value)


def json_array(text: IO[str], line: int, path: Path, report: Report) -> Rows:
    """The items of an array whose [ on `line` has been read. `json.load` would hold them all, and name no line."""
    decoder, spaces = json.JSONDecoder(), re.compile(r"\s*")
    held, at = "", 0

    def read_more() -> bool:
        nonlocal held, at
        more = text.read(max(BLOCK, len(held) - at))
        held, at = held[at:] + more, 0
        return bool(more)

    def pass_to(end: int) -> str:
        """Also passes any white space, and returns the next character."""
        nonlocal at, line
        while True:
            blank = spaces.match(held, end)
            end = blank.end() if blank else end
            line += held.count("\n", at, end)
            at, end = end, 0
            if at < len(held) or not read_more():
                return held[at : at + 1]

    mark = pass_to(0)
    while mark != "]":
        try:
            value, end = decoder.raw_decode(held, at)
        except json.JSONDecodeError as error:
            may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(held) - 10
            fault = line + held.count("\n", at, error.pos)
            if may_be_cut and read_more():
                continue
            raise Refusal(f"{path}:{fault} is not valid JSON: {error.msg}") from None
        except ValueError as error:  # a number with more digits than Python converts
            raise Refusal(f"{path}:{line} cannot be read: {printable(error)}") from None
        with report.row(place := f"{path}:{line}"):
            expect_utf8(held[at:end])
            yield place, checked(value)
        if (mark := pass_to(end)) == ",":
            pass_to(at + 1)
        elif mark != "]":
            raise Refusal(f"{path}:{line} is not valid JSON: expecting , or ]")
    if pass_to(at + 1):
        raise Refusal(f"{path}:{line} goes on after its JSON array; JSON Lines has an object on each line")


def json_rows(text: IO[str], path: Path, report: Report) -> Rows:
    line = 1
    while (first := text.read(1)).isspace():
        line += first == "\n"
    if first == "[":
        return json_array(text, line, path, report)
    if (first := first + text.readline()).rstrip().endswith(("{", "[")):  # which --skip-bad must not pass over
        raise Refusal(f"{path}:{line} starts an object of several lines, but {JSON_LAYOUT}")
    return json_lines(enumerate(chain([first], text), line), path, report)


def csv_header(lines: Iterator[str], path: Path) -> tuple[int, str, str]:
    """How many lines come before the header, the header, and the separator, which Excel's `sep=;` may state."""
    stated = None
    for skipped, line in enumerate(lines):
        if not stated and (found := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\s*', line, re.IGNORECASE)):
            stated = found[1]
        elif line.strip(",;\t \n"):
            return skipped, line, stated or max("\t,;" if suffix_of(path) == ".tsv" else ",;\t", key=line.count)
    return 0, "", ","


def csv_rows(text: IO[str], path: Path, report: Report) -> Rows:
    csv.field_size_limit(sys.maxsize)
    lines = (line.lstrip(BOM) for line in text)
    skipped, header, separator = csv_header(lines, path)
    is_spaced = separator != " " and f"{separator} " in header  # otherwise a space that starts a cell is its text
    reader = csv.reader(chain([header], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    names: list[str] = []
    while True:
        with report.row(place := f"{path}:{skipped + reader.line_num + 1}"):
            try:
                cells = next(reader, None)
            except csv.Error as error:
                why = f"is not valid CSV, where a quote that starts a cell must end it: {printable(error)}"
                raise (BadRow(why) if names else Refusal(f"{place} {why}")) from None
            if cells is None:
                return
            if not names:
                names = [name.strip() or f"number {index}" for index, name in enumerate(cells, 1)]
                if len(set(names)) < len(names):
                    raise Refusal(f"{place} names a column twice")
            elif len(names) > 1 and list(map(str.strip, cells)) == names:
                report.note("passed over {} rows that repeat the header", place)
            elif any(map(str.strip, cells)):
                expect_utf8("".join(cells))
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise BadRow(f"has {len(cells)} cells, but the header has {len(names)}")
                if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    report.note(
                        "{} cells in quotes hold tabs and line ends, as if a stray quote had joined rows", place
                    )
                yield place, dict(zip(names, cells, strict=False))


def without_nulls(value: Any) -> Any:  # noqa: ANN401  # any JSON value
    """A table gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def parquet_rows(file: IO[bytes], path: Path) -> Rows:
    import pyarrow.parquet

    def as_rows(batch: pyarrow.RecordBatch) -> list[Row]:
        """Times become text, since Python's own have no nanoseconds."""
        columns = [own.cast("string") if pyarrow.types.is_temporal(own.type) else own for own in batch.columns]
        return list(pyarrow.record_batch(columns, batch.schema.names).to_pylist(maps_as_pydicts="strict"))

    with tempfile.TemporaryFile() as copy:
        if not path.is_file() or path.suffix.lower() in DECOMPRESSORS:  # the reader seeks
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(128)
            for number, row in enumerate(chain.from_iterable(map(as_rows, batches)), 1):
                yield f"{path}, row {number}", {name: without_nulls(cell) for name, cell in row.items()}
        except (pyarrow.ArrowException, ValueError, KeyError) as error:
            raise Refusal(f"cannot read {path} as Parquet: {printable(error)}") from None


def read_rows(
    path: Path, stated: str | None, usual: str, report: Report, count: Callable[[int], object]
) -> Iterator[tuple[str, Row | Iterator[str]]]:
    """The rows, or for plain text one iterator over its blocks. `count` is given the size of each read.

    The format is the `stated` one, or else the extension's, or else the `usual` one.
    """
    kind = stated or FORMATS.get(suffix_of(path), usual)
    with reading(path), io.BufferedReader(CountedFile(path, count)) as stored:
        decompress = DECOMPRESSORS.get(path.suffix.lower())
        file: io.BufferedReader[Any] = io.BufferedReader(decompress(stored)) if decompress else stored
        if kind == "parquet":
            yield from parquet_rows(file, path)
            return
        with decode(file, path) as text:
            if kind == "text":
                yield str(path), plain_text(text, path, report, is_stated=bool(stated))
            else:
                yield from (csv_rows if kind == "csv" else json_rows)(text, path, report)
