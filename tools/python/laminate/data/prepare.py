"""The whole way from files to tokens."""

import json
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import accumulate, chain
from pathlib import Path

from tqdm import tqdm

from laminate.data.documents import tokenize_documents
from laminate.data.examples import Document, Example, example_of
from laminate.data.packing import pack
from laminate.data.recipe import Recipe
from laminate.data.rows import read_rows
from laminate.data.samples import Labeller, Sample
from laminate.data.token_file import Columns
from laminate.data.vocabulary import IGNORED, Vocabulary
from laminate.report import BadRow, Refusal, Report


def read_examples(files: list[Path], recipe: Recipe, report: Report) -> Iterator[tuple[str, Example]]:
    """Each with its place. They are all documents, or all samples."""
    kind, usual = None, "json" if recipe.kind == "samples" else "text"
    size = sum(file.stat().st_size for file in files)
    with tqdm(total=size or None, desc="preparing", unit="B", unit_scale=True, delay=2, disable=None) as progress:
        for file in files:
            for place, row in read_rows(file, recipe.format, usual, report, progress.update):
                if not isinstance(row, dict) and (recipe.columns or recipe.kind == "samples"):
                    raise Refusal(f"{file} is read as plain text, which has no columns; --format says what it is")
                with report.row(place):
                    if isinstance(row, dict):
                        example = example_of(row, place, recipe.columns, recipe.kind, report)
                    else:
                        example = Document(row)
                    own = "documents" if isinstance(example, Document) else "samples"
                    if own != (kind := kind or own):
                        raise BadRow("mixes plain text with conversations or completions, in one set of data")
                    yield place, example


class Preparation:
    """One pass over some files. It yields `runs` of a stream if they hold documents, and else `samples`."""

    def __init__(self, files: list[Path], recipe: Recipe, report: Report) -> None:
        self.recipe, self.report = recipe, report
        self.vocabulary = Vocabulary(recipe.tokenizer)
        if self.vocabulary.has_own_code:
            report.note("{} tokenizer names Python code of its own, which is not run", str(recipe.tokenizer))
        self.labeller = Labeller(self.vocabulary, recipe.chat_template, report)
        examples = read_examples(files, recipe, report)
        if (first := next(examples, None)) is None:
            raise self.nothing()
        self.examples = chain([first], examples)
        self.is_stream = isinstance(first[1], Document)
        if self.is_stream and (recipe.no_pack or recipe.chat_template):
            raise Refusal(f"{'--no-pack' if recipe.no_pack else '--chat-template'} does not apply to plain text")
        self.lengths: Counter[int] = Counter()  # of the examples, before any is truncated
        self.tokens = self.trained = self.padding = 0
        self.held_out = 0  # samples

    def nothing(self) -> Refusal:
        return Refusal(f"there is nothing to train on\n{self.report}".strip())

    def runs(self) -> Iterator[tuple[int, list[int]]]:
        """Each with its position in its document."""
        length = 0
        documents = ((place, example) for place, example in self.examples if isinstance(example, Document))
        for position, ids in chain(tokenize_documents(self.vocabulary, documents), [(0, [])]):
            if position == 0 and length > 0:
                self.lengths[length] += 1
            length, self.tokens = position + len(ids), self.tokens + len(ids)
            self.trained = self.tokens
            if ids:
                yield position, ids

    def samples(self) -> Iterator[tuple[str, Sample]]:
        """Each with its place, and no longer than a row."""
        seq = self.recipe.seq
        for place, example in self.examples:
            assert not isinstance(example, Document)
            with self.report.row(place):
                sample = self.labeller.sample(example, place)
                self.lengths[len(sample.ids)] += 1
                kept = Sample(sample.ids[: seq + 1], sample.labels[: seq + 1])
                if (trained := sum(label != IGNORED for label in kept.labels[1:])) == 0:
                    self.report.note(f"left out {{}} samples with no assistant turn within --seq {seq}", place)
                    continue
                if any(label != IGNORED for label in sample.labels[seq + 1 :]):
                    self.report.note(f"truncated {{}} samples that are longer than --seq {seq}", place)
                self.tokens, self.trained = self.tokens + len(kept.ids), self.trained + trained
                yield place, kept

    def rows(self, samples: Iterable[Sample]) -> Iterator[dict[str, list[int]]]:
        """The columns of each row. Its padding is one more sample, with no labels."""
        width = self.recipe.seq + 1
        for own in ([sample] for sample in samples) if self.recipe.no_pack else pack(samples, width):
            count = width - sum(len(sample.ids) for sample in own)
            self.padding += count
            row = [*own, Sample([0] * count, [IGNORED] * count)]
            yield {
                "input_ids": list(chain.from_iterable(sample.ids for sample in row)),
                "labels": list(chain.from_iterable(sample.labels for sample in row)),
                "position_ids": list(chain.from_iterable(range(len(sample.ids)) for sample in row)),
            }

    def write(self, out: Path, held_out: Path | None = None) -> int:
        """Returns how many tokens went to `out`. The share --eval-split goes to `held_out`."""
        with closing(Columns(out.parent)) as columns:
            if self.is_stream:
                width, end_tokens = None, {self.vocabulary.end_token()}
                for position, ids in self.runs():
                    positions = {"position_ids": range(position, position + len(ids))} if self.recipe.separate else {}
                    columns.add(input_ids=ids, **positions)
                cut = columns.length - self.held_out_tokens()
            else:
                width, end_tokens = self.recipe.seq + 1, self.labeller.end_tokens
                cut = 0
                for is_held_out, row in self.divided_rows(self.samples(), out.parent):
                    columns.add(**row)
                    cut = cut if is_held_out else columns.length
            if columns.length == 0:
                raise self.nothing()
            if held_out:
                if cut in (0, columns.length):
                    raise Refusal(f"the data is too small to be divided by --eval-split {self.recipe.eval_split}")
                columns.save(held_out, range(cut, columns.length), width, end_tokens)
            columns.save(out, range(cut), width, end_tokens)
        return cut

    def held_out_tokens(self) -> int:
        """Of a stream that has been read."""
        return round(self.tokens * (self.recipe.eval_split or 0))

    def is_held_out(self, index: int) -> bool:
        """Such samples are evenly spaced, since a file is often sorted by source or by length."""
        share = self.recipe.eval_split or 0
        return int(share * (index + 1) + 0.5) > int(share * index + 0.5)

    def divided_rows(
        self, samples: Iterable[tuple[str, Sample]], scratch: Path | None = None
    ) -> Iterator[tuple[bool, dict[str, list[int]]]]:
        """The rows to train on and then those that are held out, each after whether it is."""
        with tempfile.TemporaryFile(dir=scratch) as aside:

            def for_training() -> Iterator[Sample]:
                for index, (_, sample) in enumerate(samples):
                    if self.is_held_out(index):
                        aside.write(json.dumps([sample.ids, sample.labels]).encode() + b"\n")
                        self.held_out += 1
                    else:
                        yield sample

            yield from ((False, row) for row in self.rows(for_training()))
            aside.seek(0)
            yield from ((True, row) for row in self.rows(Sample(*json.loads(line)) for line in aside))

    def summary(self) -> str:
        """Of what has been read."""
        lengths, count = sorted(self.lengths), self.lengths.total()
        below = list(accumulate(self.lengths[length] for length in lengths))
        median, high = (lengths[bisect_left(below, share * count)] for share in (0.5, 0.95))
        text = (
            f"{count} {'documents' if self.is_stream else 'samples'} of {lengths[0]} to {lengths[-1]} tokens "
            f"(median {median}, 95th percentile {high}); {self.trained} of {self.tokens} tokens are trained on"
        )
        if self.is_stream:
            return text + "\n"
        filled, width = self.tokens + self.padding, self.recipe.seq + 1
        return f"{text}; {filled // width} rows of {width}, with {self.padding / filled:.1%} padding\n"
