#!/usr/bin/env python3
"""Text for `laminate`, through a Hugging Face folder's tokenizer."""

import argparse
import os
import sys
from pathlib import Path

from laminate.data.files import list_files
from laminate.data.recipe import (
    Recipe,
    add_document_options,
    add_reading_options,
    add_sample_options,
    add_template_option,
)
from laminate.program import find_program
from laminate.report import Refusal, Report, run_program


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(description=__doc__)
    verbs = root.add_subparsers(dest="verb", required=True)
    stream = verbs.add_parser("tokenize", help='text files, or tables with "text", to a token stream')
    add_document_options(stream)
    rows = verbs.add_parser("chat", help="conversations or completions to rows that train on the answers")
    rows.add_argument("--seq", type=int, default=512, help="predictions in each row (512)")
    add_sample_options(rows)
    sample = verbs.add_parser(
        "generate", help="continue a prompt; other options go to `laminate generate`", allow_abbrev=False
    )
    sample.add_argument("--prompt", required=True, action="append")
    sample.add_argument("--chat", action="store_true", help="put the prompt in the chat template, and print the answer")
    add_template_option(sample)
    sample.add_argument("--laminate", help="the program; by default the one built or installed with this script")
    for verb in (stream, rows, sample):
        verb.add_argument("--model", type=Path, required=True, help="a Hugging Face folder with a tokenizer")
    for verb in (stream, rows):
        verb.add_argument("files", type=Path, nargs="+")
        verb.add_argument("--out", type=Path, required=True, help="the .safetensors file to write")
        verb.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
        add_reading_options(verb)
    return root


def convert(args: argparse.Namespace) -> None:
    from laminate.data.prepare import Preparation

    if args.out.suffix != ".safetensors":
        raise Refusal(f"--out {args.out} must end in .safetensors")
    if args.out.is_dir() or not args.out.parent.is_dir() or not os.access(args.out.parent, os.W_OK):
        raise Refusal(f"--out {args.out} must be a file in a folder that exists, and can be written to")
    if args.out.exists() and not args.overwrite:
        raise Refusal(f"--out {args.out} exists; give --overwrite to replace it")
    if args.verb == "chat" and args.seq < 1:
        raise Refusal(f"--seq must be positive, but is {args.seq}")
    recipe = Recipe.of(args, tokenizer=args.model, kind="samples" if args.verb == "chat" else "documents")
    report = Report(skip_bad=args.skip_bad)
    tokens = Preparation(list_files(args.files, report), recipe, report).write(args.out)
    print(f"{report}wrote {tokens} tokens to {args.out}", file=sys.stderr)


def main(words: list[str]) -> None:
    args, rest = parser().parse_known_args(words)
    if args.verb != "generate":
        return convert(parser().parse_args(words))  # which passes nothing on
    from laminate.data.vocabulary import Vocabulary
    from laminate.generate import generate

    command = [find_program(args.laminate), "generate", f"--model={args.model}", *rest]
    return generate(command, Vocabulary(args.model), args.prompt, chat=args.chat, template=args.chat_template)


if __name__ == "__main__":
    run_program("text.py", lambda: main(sys.argv[1:]))
