"""Which files a command line means, and in what format."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from laminate.report import Refusal, Report

FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet", ".csv": "csv", ".tsv": "csv"}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
TOKEN_FILES = (".safetensors", ".npy", ".bin")


def suffix_of(path: Path) -> str:
    """The extension in lower case, before that of any compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSIONS else path.name).suffix.lower()


def holds_tokens(files: list[Path]) -> bool:
    """Whether they are token files, and not text."""
    tokens = [file for file in files if suffix_of(file) in TOKEN_FILES]
    if 0 < len(tokens) < len(files):
        raise Refusal("the data's files must all hold tokens, or all hold text")
    if packed := next((file for file in tokens if file.suffix.lower() in COMPRESSIONS), None):
        raise Refusal(f"{packed} is a compressed token file; decompress it first")
    return len(tokens) == len(files)


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """With 2 before 10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(40), str(path)))


def files_in(folder: Path, report: Report, *, as_bytes: bool) -> list[Path]:
    """A folder's token files; if it has none, its tables; if it has none of those, or `as_bytes`, all its files."""
    entries = in_natural_order(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if not entry.is_dir()]
    if not files:
        raise Refusal(f"the folder {folder} has no files of its own")
    tables = [file for file in files if suffix_of(file) in FORMATS and not as_bytes]
    chosen = [file for file in files if suffix_of(file) in TOKEN_FILES] or tables or files
    for entry in in_natural_order(set(entries) - set(chosen)):
        report.note("passed over {} entries of a folder", str(entry))
    return chosen


def list_files(names: Iterable[Path], report: Report, *, as_bytes: bool = False) -> list[Path]:
    """Each name is a file, a pipe, a folder, a pattern, or - for standard input."""
    files = []
    for name in names:
        if name.is_dir():
            files += files_in(name, report, as_bytes=as_bytes)
        elif name.exists():
            files.append(name)
        elif name == Path("-"):
            files.append(Path("/dev/stdin"))
        elif matches := glob.glob(str(name)):  # noqa: PTH207  # Path.glob takes no absolute pattern
            files += in_natural_order(map(Path, matches))
        else:
            raise Refusal(f"no file matches {name}")
    return files
