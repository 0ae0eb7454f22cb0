"""python -m laminate.log_samples TOKENIZER: prints the samples in a log's lines as text, and passes the lines on."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from laminate.data.vocabulary import Vocabulary
from laminate.report import run_program


def print_samples(lines: Iterable[str], vocabulary: Vocabulary) -> None:
    for line in lines:
        entry = json.loads(line)
        for key, step in (("initial_samples", 0), ("samples", entry["step"])):
            for number, tokens in enumerate(entry.get(key, []), 1):
                text = json.dumps(vocabulary.decode(tokens, special=False), ensure_ascii=False)
                print(f"step {step}: sample {number}: {text}", file=sys.stderr, flush=True)
        print(line, end="", flush=True)


if __name__ == "__main__":
    run_program("laminate", lambda: print_samples(sys.stdin, Vocabulary(Path(sys.argv[1]))))
