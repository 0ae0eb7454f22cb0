"""Writes a token file of any size. The safetensors package would need it all in memory."""

import json
import os
import tempfile
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import IO

TOKEN_BYTES = 4


def stream_length(path: Path) -> int | None:
    """How many tokens a file that `Columns` saved has, or None if they are in rows."""
    with path.open("rb") as file:
        shape = json.loads(file.read(int.from_bytes(file.read(8), "little")))["input_ids"]["shape"]
    return int(shape[0]) if len(shape) == 1 else None


class Columns:
    """int32 columns of one length, kept in nameless files in `folder` until that length is known."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.length = folder, 0
        self.files: dict[str, IO[bytes]] = {}

    def add(self, **columns: Iterable[int]) -> None:
        for name, values in columns.items():
            if name not in self.files:
                self.files[name] = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115  # closed by `close`
            array("i", values).tofile(self.files[name])
        self.length = self.files["input_ids"].tell() // TOKEN_BYTES

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    def save(self, path: Path, part: range, width: int | None, end_tokens: set[int]) -> None:
        """Writes `part` of each column, as rows of `width` or as a stream. The file appears only once it is whole."""
        size, shape = len(part) * TOKEN_BYTES, [len(part) // width, width] if width else [len(part)]
        header: dict[str, object] = {"__metadata__": {"laminate_end_tokens": ",".join(map(str, sorted(end_tokens)))}}
        for index, name in enumerate(self.files):
            header[name] = {"dtype": "I32", "shape": shape, "data_offsets": [index * size, (index + 1) * size]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as out:
                out.write(len(text).to_bytes(8, "little") + text)
                for file in self.files.values():
                    file.seek(part.start * TOKEN_BYTES)
                    for done in range(0, size, 1 << 20):
                        out.write(file.read(min(size - done, 1 << 20)))
                out.flush()
                os.fsync(out.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
