"""Data in each format and shape gives the same tokens, and a bad row is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import threading
from unittest import mock

import pyarrow
import pyarrow.parquet
from text_support import TextCase, lines, say

PAIRS = [("Où est le quai ?", 'Two lines,\n"quoted"; 🌊'), ("0.1 + 0.2?", "About [0.3]"), ("Three?", "Yes")]
CHATS = [{"messages": [say("user", question), say("assistant", answer)]} for question, answer in PAIRS]


def table(rows, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows(rows)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out, row_group_size=2)
    return out.getvalue()


class Rows(TextCase):
    def setUp(self):
        super().setUp()
        self.model = self.byte_model()
        self.expected = self.convert("chat", self.model, self.file("clean.jsonl", lines(*CHATS)))

    def assert_same(self, *words):
        self.assertEqual(self.convert("chat", self.model, *words), self.expected)

    def test_each_format(self):
        clean, cells = lines(*CHATS).encode(), [("instruction", "output"), *PAIRS]
        for name, content in {
            "a.JSONL": b"\xef\xbb\xbf\r\n" + clean.replace(b"\n", b"\r\n \r\n"),
            "a.ndjson": clean.decode().encode("utf-16"),
            "lines.json": clean,
            "joined.jsonl": "".join("\ufeff" + lines(chat) for chat in CHATS),
            "joined.csv": "".join("\ufeff" + table([cells[0], pair]) for pair in PAIRS),
            "excel.csv": "\ufeffsep=|\r\n" + table(cells, "|"),
            "array.json": json.dumps(CHATS, indent=2),
            "a.jsonl.gz": gzip.compress(clean[:50]) + gzip.compress(clean[50:]),
            "a.jsonl.bz2": bz2.compress(clean),
            "a.jsonl.xz": lzma.compress(clean),
            "a.jsonl.zst": pyarrow.compress(clean, "zstd", asbytes=True),
            "a.parquet": parquet(CHATS),
            "timed.parquet": parquet([chat | {"at": pyarrow.scalar(1, pyarrow.timestamp("ns"))} for chat in CHATS]),
            "a.parquet.gz": gzip.compress(parquet(CHATS)),
            "a.csv": table(cells),
            "b.csv": "\ufeff;\r\n" + table([("Instruction ", "OUTPUT"), ("", ""), *PAIRS, ()], ";"),
            "spaced.csv": table(cells, "|").replace("|", ", "),
            "a.tsv": table(cells, "\t"),
            "sparse.csv": table([("messages", "instruction", "output"), *(("", *pair) for pair in PAIRS)]),
            "turns.csv": table([("prompt", "completion"), *([json.dumps([m]) for m in c["messages"]] for c in CHATS)]),
            "nested.csv": table([("messages",), *((json.dumps(chat["messages"]),) for chat in CHATS)]),
        }.items():
            with self.subTest(name):
                self.assert_same(self.file(name, content))

    def test_each_shape(self):
        for shape in [
            lambda q, a: {
                "conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a, "weight": None}]
            },
            lambda q, a: {"Messages": [say("User", q), say("Assistant", [{"type": "text", "text": a}])]},
            lambda q, a: {"instruction": q, "input": "", "output": a},
            lambda q, a: {"prompt": [say("user", q)], "completion": [say("assistant", a)]},
        ]:
            self.assert_same(self.file("in.jsonl", lines(*(shape(*pair) for pair in PAIRS))))
        plain = self.file("in.jsonl", lines(*({"input": question, "output": answer} for question, answer in PAIRS)))
        self.assert_same(plain, "--columns=instruction=input,system=persona")
        self.assertIn('3 rows have no column "persona"', self.said)
        named = self.file("in.csv", table([("id", "Q", "A"), *((i, *pair) for i, pair in enumerate(PAIRS))]))
        self.assertIn("It has: id, Q, A", self.refusal("chat", self.model, named))
        misspelt = self.refusal("chat", self.model, named, "--columns=prompt=q,completion=outptu")
        self.assertIn('in.csv:2 has no column "outptu", which --columns names. It has: id, Q, A', misspelt)
        self.assert_same(named, "--columns=instruction=q,output=A")
        self.assertIn('3 rows have the column "id", which is not used: /in.csv:2; /in.csv:4; /in.csv:5', self.said)

    def test_alpaca_joins_its_input_and_a_completion_takes_no_template(self):
        row = {"system": "Count.", "instruction": "Add", "input": "1, 2", "output": 3}
        whole = "<turn>system:Count.<stop><turn>user:Add\n\n1, 2<stop><turn>assistant:3<stop>"
        self.assertEqual(self.texts(self.model, row), (whole, "3<stop>"))
        self.assertEqual(self.texts(self.model, {"prompt": "é =", "completion": " e"}), ("é = e</s>", " e</s>"))

    def test_a_folder_and_a_pattern_are_in_natural_order(self):
        for number, chat in zip((2, 9, 10), CHATS, strict=True):
            self.file(f"set/part-{number}.jsonl", lines(chat))
        self.file("set/README.md", "About the set")
        self.assert_same(self.folder / "set/part-*")
        self.assert_same(self.folder / "set")
        self.assertIn("passed over 1 entries of a folder: /set/README.md", self.said)

    def test_a_pipe(self):
        os.mkfifo(pipe := self.folder / "pipe")
        for content, words in [(lines(*CHATS).encode(), []), (parquet(CHATS), ["--format=parquet"])]:
            threading.Thread(target=pipe.write_bytes, args=[content]).start()
            self.assert_same(pipe, *words)
        threading.Thread(target=pipe.write_text, args=[lines({"text": "a"})]).start()
        self.assertIn("--format json or --format text", self.refusal("tokenize", self.model, pipe))

    def test_a_table_under_an_unknown_extension_is_reported(self):
        rows, prose = lines({"text": "a"}, {"text": "b"}), '{"title": "Tides"}\nThe sea rose.'
        for name, content, kind in [
            ("a.jsonl.txt", rows, "json"),
            ("a.jl", rows, "json"),
            ("a.bak.gz", gzip.compress(json.dumps([{"text": "a"}], indent=1).encode()), "json"),
            ("long.txt", lines({"text": "a " * 50_000}), "json"),
            ("a.CSV.bak", "text\na\n", "csv"),
        ]:
            self.convert("tokenize", self.model, self.file(name, content))
            self.assertIn(f"--format {kind} or", self.said)
        for content, words, length in [
            (rows, ["--format=json"], 4),
            (rows, ["--format=text"], len(rows) + 1),
            (prose, [], len(prose) + 1),
            ("[1] {a}", [], 8),
        ]:
            columns = self.convert("tokenize", self.model, self.file("a.txt", content), *words)
            self.assertEqual((len(columns["input_ids"]), "--format" in self.said), (length, False))

    def test_json_of_another_layout_is_told_which_are_read(self):
        for content, words in [
            (json.dumps({"data": CHATS}, indent=1), ["--skip-bad"]),
            (json.dumps(CHATS[0], indent=1), []),
            (json.dumps({"data": CHATS}), []),
            ('{"instruction": "a",\n "output": "b"}', []),
        ]:
            why = self.refusal("chat", self.model, self.file("in.json", content), *words)
            self.assertRegex(why, "in.json:1 .* must be one array of objects, or have one object on each line")

    def test_an_array_is_read_alike_wherever_its_blocks_end(self):
        flagged = [chat | {"flags": [True, None, -1.5e-3]} for chat in CHATS]
        path = self.file("in.json", "\n" + json.dumps(flagged, indent=1))
        for block in range(1, 60):
            with mock.patch("laminate.data.rows.BLOCK", block):
                self.assert_same(path)
                self.assertIn("/in.json:3; /in.json:20; /in.json:37\n", self.said)

    def test_a_bad_row_is_named_or_skipped(self):
        for bad, why in [
            (b'{"messages": ', "is not a line of JSON"),
            (b"3", "must be an object"),
            (b'{"messages": "caf\xe9"}', "is not UTF-8"),
            (b'{"messages": "\\ud83d"}', "has half of a character"),
            (b'{"messages": ' + b"[" * 100_000, "is nested too deeply"),
            (json.dumps({"messages": json.dumps([say("user", "\ud83d")])}).encode(), "has half of a character"),
            (b'{"messages": 3}', 'must have a list, or its JSON, as "messages"'),
            (b'{"messages": []}', "has no messages"),
            (b'{"messages": [{"role": "asistant", "content": "a"}]}', "has the role 'asistant'"),
            (b'{"messages": [{"role": "user"}]}', 'has a message from the user with no "content"'),
            (b'{"instruction": "a", "output": NaN}', 'has a "output" that is not text'),
            (b'{"instruction": [{"type": "image"}], "output": "a"}', 'has a "instruction" that is not text'),
            (b'{"text": "a"}', 'must have "messages"'),
        ]:
            with self.subTest(why):
                path = self.file("in.jsonl", lines(CHATS[0]).encode() + bad + b"\n" + lines(*CHATS[1:]).encode())
                self.assertIn(f"in.jsonl:2 {why}", self.refusal("chat", self.model, path))
                self.assert_same(path, "--skip-bad")
                self.assertIn(f"skipped 1 bad rows: /in.jsonl:2 {why}", self.said)

    def test_doubtful_cells_are_reported(self):
        path = self.file("in.tsv", 'instruction\toutput\t\t\na\t"b\nc\t12"\t\t\nd\t\tlost\t\ne\t"f" g\t\t\nh\ti\t\t\n')
        self.convert("chat", self.model, path, "--skip-bad")
        for note in ("joined rows: /in.tsv:2", '"number 3", which is not used: /in.tsv:4', "empty answer: /in.tsv:4"):
            self.assertIn(note, self.said)
        self.assertIn("skipped 1 bad rows: /in.tsv:5 is not valid CSV", self.said)

    def test_a_damaged_file_is_named(self):
        for name, content, why in [
            ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "a.json:3 is not valid JSON"),
            ("a.json", '[{"text": "a"}\n', "a.json:2 is not valid JSON"),
            ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "a.json:2 goes on after its JSON array"),
            ("a.csv", "id,text\n1,a\n2,b,c\n", "a.csv:3 has 3 cells, but the header has 2"),
            ("a.csv", 'text\na\n"b\nc\n', "a.csv:3 is not valid CSV"),
            ("a.csv", "sep=;\nid;text\n1;a;b\n", "a.csv:3 has 3 cells, but the header has 2"),
            ("a.csv", "text,text\na,b\n", "a.csv:1 names a column twice"),
            ("a.txt", b"a\n" * 50_000 + b"caf\xe9", "a.txt:50001 is not UTF-8"),
            ("a.txt", "some text".encode("utf-16-le"), "UTF-16"),
            ("a.txt.gz", gzip.compress(os.urandom(50_000).hex().encode())[:-100], "a.txt.gz: Compressed file ended"),
            ("a.parquet", parquet(CHATS)[:-9], "a.parquet as Parquet"),
            ("a.jsonl", "\n", "nothing to train on"),
        ]:
            with self.subTest(why):
                self.assertIn(why, self.refusal("tokenize", self.model, self.file(name, content)))
