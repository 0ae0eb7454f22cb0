"""Runs the `laminate` program named by $LAMINATE on $LAMINATE_DEVICE, with the standard library alone."""

import json
import os
import random
import shutil
import struct
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DECODERS = Path(__file__).parent.parent / "data" / "decoders"
DATA = DECODERS / "data.safetensors"
PROGRAM = os.environ["LAMINATE"]
DEVICE = os.environ.get("LAMINATE_DEVICE", "cpu")
CODES = {"F32": "f", "F16": "e", "BF16": "H", "I64": "q", "I32": "i"}


def read_header(path):
    raw = Path(path).read_bytes()
    (length,) = struct.unpack_from("<Q", raw)
    return json.loads(raw[8 : 8 + length]), raw[8 + length :]


def write_header(path, header, body):
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + body)


def read_tensors(path):
    """By name: (dtype, shape, flat values). bf16 values stay as their bits."""
    header, body = read_header(path)
    header.pop("__metadata__", None)
    return {
        name: (
            e["dtype"],
            e["shape"],
            [v for (v,) in struct.iter_unpack(CODES[e["dtype"]], body[slice(*e["data_offsets"])])],
        )
        for name, e in header.items()
    }


def write_tensors(path, tensors):
    header, body = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(packed)]}
        body += packed
    write_header(path, header, body)
    return path


def write_rows(path, **columns):
    return write_tensors(
        path,
        {name: ("I32", [len(rows), len(rows[0])], [v for row in rows for v in row]) for name, rows in columns.items()},
    )


def weights_of(run):
    """Every exported value, in the order of the names."""
    tensors = read_tensors(run / "model" / "model.safetensors")
    return [value for name in sorted(tensors) for value in tensors[name][2]]


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def saved_steps(run):
    files = [*run.glob("checkpoint.safetensors"), *run.glob("checkpoints/*.safetensors")]
    return sorted(int(read_header(path)[0]["__metadata__"]["steps"]) for path in files)


def random_tokens(count, vocabulary=23):
    draw = random.Random(count)
    return [draw.randrange(vocabulary) for _ in range(count)]


def command(verb, **options):
    """Options as keywords: no_shuffle=True is --no-shuffle, and None leaves one out."""
    words = [PROGRAM, verb]
    for name, value in ({"device": DEVICE, "dtype": "fp32"} | options).items():
        flag = "--" + name.replace("_", "-")
        words += [] if value is None else [flag] if value is True else [f"{flag}={value}"]
    return words


def execute(words, **settings):
    return subprocess.run(words, capture_output=True, text=True, errors="replace", check=False, timeout=300, **settings)


def in_parallel(check, cases):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda case: check(*case), cases))


class Case(unittest.TestCase):
    needs_device = True

    @classmethod
    def setUpClass(cls):
        if cls.needs_device and DEVICE == "cuda":
            probe = execute(command("eval", model=DECODERS / "llama", data=DATA))
            if "no usable GPU" in probe.stderr:
                raise unittest.SkipTest("there is no GPU")

    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="laminate é "))
        self.addCleanup(shutil.rmtree, self.folder)

    def succeed(self, verb, **options):
        result = execute(command(verb, **options))
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def refuse(self, pieces, verb, **options):
        result = execute(command(verb, **options))
        self.assertIn(result.returncode, range(1, 126), result.stderr)
        self.assertEqual(result.stdout, "")
        for piece in pieces:
            self.assertIn(str(piece), result.stderr)

    def train(self, **options):
        out = options.pop("out", None) or Path(tempfile.mkdtemp(dir=self.folder))
        self.succeed("train", out=out, **options)
        return out

    def score(self, **options):
        return json.loads(self.succeed("eval", **options).stdout)

    def copy_of(self, variant, **changes):
        """A checkpoint that the test may spoil, with some keys of its config changed."""
        copy = Path(tempfile.mkdtemp(dir=self.folder))
        shutil.copytree(DECODERS / variant, copy, dirs_exist_ok=True)
        (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
        return copy

    def assert_close(self, actual, expected, tolerance):
        for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
            self.assertLessEqual(abs(a - b), tolerance, f"at {index}: {a} and {b}")
