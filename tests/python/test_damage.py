"""The front's own parsers read a damaged file as the standard library does, or refuse it."""

import csv
import io
import json
import random
from contextlib import suppress
from unittest import mock

from laminate.config_file import read_options
from laminate.data.rows import read_rows
from laminate.report import Refusal, Report
from text_support import TextCase

ROWS = [{"text": 'a "b",\n[é]', "more": [1.5e3, None, {"c": True}]}, {"text": "🌊"}, {}]
OPTIONS = '%YAML 1.1\n---\nlr: &a 1e-4\nmin-lr: *a\ndata: [~/a, "\\U0001F30A"]\nprompt: |\n  b\nmerge: !!str yes\n'
PIECES = [*(bytes([byte]) for byte in b"[]{},;:\"'\\&*!-? \t\r\n\0\xff8"), "\ufeff".encode(), b"\\ud83c", b"sep="]


def damaged(text, count=400):
    generator = random.Random(0)
    for _ in range(count):
        content = bytearray(text.encode())
        for _ in range(generator.randint(1, 3)):
            at, start = (generator.randint(0, len(content)) for _ in range(2))
            piece = generator.choice([b"", generator.choice(PIECES), content[start : start + 9]])
            content[at : at + generator.choice([0, 1, 1, 5])] = piece
        yield bytes(content)


class Damage(TextCase):
    def rows(self, name, content, *, skip_bad=False):
        """None if the file is refused."""
        with suppress(Refusal):
            path, report = self.file(name, content), Report(skip_bad=skip_bad)
            return [row for _, row in read_rows(path, None, "text", report, lambda _: None)]
        return None

    def test_an_array_is_read_as_json_reads_it(self):
        for number, content in enumerate(damaged(json.dumps(ROWS, indent=1))):
            with self.subTest(content), mock.patch("laminate.data.rows.BLOCK", 1 + number % 40):
                self.rows("a.json", content, skip_bad=True)
                if (rows := self.rows("a.json", content)) is not None:
                    self.assertEqual(rows, json.loads(content))

    def test_a_table_is_read_as_csv_reads_it(self):
        for body in damaged('1,"a ""b"",\nc"\n2,é\n3,\n'):
            with self.subTest(body):
                self.rows("a.csv", body, skip_bad=True)
                if (rows := self.rows("a.csv", b"id,text\n" + body)) is not None and "\ufeff" not in body.decode():
                    cells = csv.reader(io.StringIO(body.decode(), newline=None))
                    expected = [own[:2] for own in cells if "".join(own).strip()]
                    self.assertEqual([list(row.values()) for row in rows], expected)

    def test_options_become_words_or_are_refused(self):
        for name, text in [("a.yaml", OPTIONS), ("a.json", '{"lr": 1e-4, "data": ["a", "🌊"], "merge": true}')]:
            for content in damaged(text):
                with self.subTest(content), suppress(Refusal):
                    for option, words in read_options(self.file(name, content)).items():
                        for word in words:
                            self.assertRegex(word, f"^--{option}=[^\0\ud800-\udfff]+$")

    def test_extreme_values_are_refused(self):
        self.assertIsNone(self.rows("a.json", '[{"text": ' + "1" * 5000 + "}]"))
        aliases = "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60))
        for text, why in [('lr: "\\U8001F600"', "is not YAML"), ("a0: &a0 1\n" + aliases, "a1 must be a number")]:
            with self.assertRaisesRegex(Refusal, why):
                read_options(self.file("a.yaml", text))
