"""`laminate data show`: what training would see."""

from collections import deque
from collections.abc import Iterator
from itertools import groupby

from laminate.data.prepare import Preparation
from laminate.data.samples import Sample
from laminate.data.vocabulary import IGNORED, Vocabulary
from laminate.report import printable

SHOWN_TOKENS = 200  # of a document


def marked(vocabulary: Vocabulary, sample: Sample) -> str:
    """The text, with what is trained on between ⟦ and ⟧."""
    text = ""
    for trained, pairs in groupby(zip(sample.ids, sample.labels, strict=True), lambda pair: pair[1] != IGNORED):
        part = vocabulary.decode([token for token, _ in pairs], special=True)
        text += f"⟦{part}⟧" if trained else part
    return "\n".join(printable(line, len(line)) for line in text.split("\n"))


def show(preparation: Preparation, examples: int) -> None:
    """Prints the first `examples`, and then a summary of all."""

    def samples() -> Iterator[tuple[str, Sample]]:
        for index, (place, sample) in enumerate(preparation.samples()):
            if index < examples:
                title = place + " (held out)" * preparation.is_held_out(index)
                print(f"── {title}\n{marked(preparation.vocabulary, sample)}\n", flush=True)
            yield place, sample

    if preparation.is_stream:
        for number, ids in enumerate((ids for position, ids in preparation.runs() if position == 0), 1):
            if number <= examples:
                text = marked(preparation.vocabulary, Sample(ids[:SHOWN_TOKENS], ids[:SHOWN_TOKENS]))
                print(f"── document {number}\n{text}{' …' * (len(ids) > SHOWN_TOKENS)}\n", flush=True)
    else:
        deque(preparation.divided_rows(samples()), maxlen=0)
    if preparation.tokens == 0:
        raise preparation.nothing()
    print(f"{preparation.report}{preparation.summary()}", end="")
    if preparation.recipe.eval_split:
        tokens, count = preparation.held_out_tokens(), preparation.held_out
        print(f"--eval-split holds out {f'the last {tokens} tokens' if preparation.is_stream else f'{count} samples'}")
