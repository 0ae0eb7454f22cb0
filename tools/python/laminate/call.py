"""The front's command line."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from laminate import hub, model_facts
from laminate.config_file import with_config
from laminate.data.extension import extended
from laminate.data.recipe import (
    Recipe,
    add_document_options,
    add_reading_options,
    add_sample_options,
    add_template_option,
)
from laminate.report import Refusal

LONGEST_DEFAULT_ROW = 2048
TEMPLATE_FILES = "A --chat-template with a dot or a slash in its name is a Jinja file."
MODEL = "required: a Hugging Face folder, OWNER/NAME on the hub, a config.json, or a preset such as tiny or 135m"
RUN_MODEL = "the run's model, if it has moved, or the base of --adapter: a folder, or OWNER/NAME on the hub"
DATA = (
    "files, folders, patterns, or - for standard input: text, JSON, CSV, Parquet, or tokens in .safetensors, .npy or "
    ".bin. With no tokenizer, text is read as raw bytes"
)
SEQ = f"predictions in each row; by default the model's context, at most {LONGEST_DEFAULT_ROW}, or 512 for a stream"


def positive(text: str) -> int:
    if not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be from 1 to {2**31 - 1}, but is {text}")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1, but is {text}")
    return float(text)


def filled(text: str) -> str:
    """An unset shell variable must not pass for an option that was left out, or for the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("is empty")
    return text


def path(text: str) -> Path:
    return Path(filled(text))


class Once(argparse.Action):
    """Refuses a second value, as the program does."""

    def __call__(
        self, _: argparse.ArgumentParser, options: argparse.Namespace, value: object, __: object = None
    ) -> None:
        if getattr(options, self.dest) is not self.default:
            raise argparse.ArgumentError(self, "is given twice")
        setattr(options, self.dest, value)


def with_bare_flags(words: list[str], parser: argparse.ArgumentParser) -> Iterator[str]:
    """Respells `--flag=true` and `--flag=false`, which the program takes and argparse does not."""
    for word in words:
        name, _, value = word.partition("=")
        is_flag = name.startswith("--") and parser.get_default(name[2:].replace("-", "_")) is False
        if not (is_flag and value.lower() in ("false", "no", "off")):
            yield name if is_flag and value.lower() in ("true", "yes", "on") else word


def for_argparse(words: list[str]) -> Iterator[str]:
    """Respells two forms that the program takes and argparse does not: `--data=a b`, and `--prompt -text`."""
    rest = iter(words)
    for word in rest:
        if re.match(r"--(data|eval-data|add-tokens)=[^-]", word):
            yield from word.split("=", 1)
        elif word in ("--prompt", "--sample-prompt") and (text := next(rest, None)) is not None:
            yield f"{word}={text}"
        else:
            yield word


class Call:
    """A command line: the options that the front reads, and the `rest`, which only the program does."""

    def __init__(self, verb: str, words: list[str]) -> None:
        self.verb = verb
        self.parser = parser = argparse.ArgumentParser(f"laminate {verb}", add_help=False, allow_abbrev=False)
        parser.register("action", None, Once)
        parser.add_argument("-h", "--help", action="store_true", help=argparse.SUPPRESS)
        parser.add_argument("--laminate", help=argparse.SUPPRESS)
        group = parser.add_argument_group("With text", TEMPLATE_FILES)
        group.add_argument("--model", type=filled, help=RUN_MODEL if verb == "export" else MODEL)
        group.add_argument("--adapter", type=filled, help="a PEFT folder or a hub name, to load over --model")
        group.add_argument(
            "--tokenizer", type=filled, help="a folder or a hub name; by default the adapter's or the model's"
        )
        group.add_argument("--config", metavar="FILE", help="take options from this YAML or JSON file")
        self.text_options: list[argparse.Action] = []
        if verb == "generate":
            group.add_argument("--prompt", action="append", help="text to continue; once for each prompt")
            group.add_argument(
                "--chat", action="store_true", help="ask through the chat template, and print the answer"
            )
            add_template_option(group)
        elif verb == "export":
            add_template_option(group)
        else:
            self.add_data_options(group)
        if verb not in ("eval", "generate"):
            group.add_argument("--add-tokens", nargs="+", action="extend", metavar="TOKEN", help="for the tokenizer")
        self.has_config = any(word.partition("=")[0] == "--config" for word in words)
        words = with_config(list(for_argparse(words)))
        self.options, self.rest = parser.parse_known_args(list(with_bare_flags(words, parser)))
        if getattr(self.options, "tensorboard", False) and self.options.pipe_log is not None:
            raise Refusal("--tensorboard and --pipe-log both read the log; choose one")
        if getattr(self.options, "eval_split", None) and self.options.eval_data:
            raise Refusal("--eval-split and --eval-data both give the held-out data; choose one")
        self.given = self.record()
        self.extended_tokenizer: Path | None = None

    def add_data_options(self, group: argparse._ArgumentGroup) -> None:
        files: dict[str, Any] = {"type": path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
        group.add_argument("--data", **files, help=DATA)
        group.add_argument("--seq", type=positive, help=SEQ)
        self.text_options = add_reading_options(group) + add_document_options(group) + add_sample_options(group)
        if self.verb != "eval":
            group.add_argument("--eval-data", **files, help="held-out data: scored first, every --eval-every, and last")
            self.text_options.append(
                group.add_argument("--eval-split", type=share, metavar="SHARE", help="hold out this share of --data")
            )
            group.add_argument("--sample-prompt", action="append", help="text to continue when held-out data is scored")
            group.add_argument("--sample-chat", action="store_true", help="ask those through the chat template")
            group.add_argument("--tensorboard", action="store_true", help="write events into --out's tensorboard/")
            # The program's own options, which the front must see too.
            for name, kind in (("--out", filled), ("--pipe-log", filled), ("--vocabulary", positive)):
                group.add_argument(name, type=kind, help=argparse.SUPPRESS)
        if self.verb == "data show":
            group.add_argument("--examples", type=positive, default=3, metavar="N", help="how many to print (3)")

    def record(self) -> dict[str, object]:
        """The front's options as the user gave them, and as --config reads them. None stands for one not given."""
        given = {name.replace("_", "-"): value or None for name, value in vars(self.options).items()}
        for name, value in given.items():
            if isinstance(value, dict):
                given[name] = ",".join(map("=".join, value.items()))
            elif isinstance(value, list):
                given[name] = list(map(str, value))
        return given | {"laminate": None}

    def resolve_names(self) -> None:
        """Downloads what is named on the hub, and extends the tokenizer."""
        options = self.options
        if options.model:
            weights = self.verb in ("train", "eval", "generate") or bool(options.adapter)
            options.model = hub.resolve(options.model, "--model", weights=weights)
        if options.adapter:
            options.adapter = hub.resolve(options.adapter, "--adapter", weights=True)
        if options.tokenizer:
            options.tokenizer = hub.resolve(options.tokenizer, "--tokenizer", weights=False)
        tokens, template = getattr(options, "add_tokens", None) or [], getattr(options, "chat_template", None) or ""
        template_file = Path(template) if re.search("[./]", template) else None
        if template and not template_file and self.verb == "export":
            raise Refusal("--chat-template of export must be a file, since all named templates are exported")
        may_grow = hasattr(options, "vocabulary")
        if not (tokens or template_file or (options.tokenizer and may_grow)):
            return
        if not (tokenizer := self.tokenizer()):
            raise self.no_tokenizer("--add-tokens" if tokens else "--chat-template")
        self.extended_tokenizer, size = extended(tokenizer, tokens, template_file)
        if template_file:
            options.chat_template = "default"
        if may_grow and (tokens or options.tokenizer):
            options.vocabulary = max(options.vocabulary or 0, size)

    def model_folder(self) -> Path | None:
        """For a bare config, the folder that it is in."""
        if not self.options.model:
            return None
        model = Path(self.options.model)
        return model.parent if model.is_file() else model if (model / "config.json").exists() else None

    def tokenizer(self) -> Path | None:
        if named := self.extended_tokenizer or self.options.tokenizer:
            return Path(named)
        folders = [Path(folder) for folder in (self.options.adapter, self.model_folder()) if folder]
        names = ("tokenizer.json", "tokenizer_config.json")
        return next((folder for folder in folders if any((folder / name).exists() for name in names)), None)

    def no_tokenizer(self, needer: object) -> Refusal:
        """For an option or a file that needs one."""
        return Refusal(model_facts.why_no_tokenizer(self.options.model, str(needer)))

    def recipe(self, tokenizer: Path) -> Recipe:
        return Recipe.of(self.options, tokenizer=tokenizer, seq=self.options.seq or self.default_row())

    def default_row(self) -> int:
        context = model_facts.context(self.options.model or self.options.tokenizer)
        return min(context or LONGEST_DEFAULT_ROW, LONGEST_DEFAULT_ROW)

    def words(self, *names: str) -> list[str]:
        """The program's command line, with these of the front's options."""
        words = ["plan" if self.verb == "data show" else self.verb, *self.rest]  # which also takes train's options
        values = vars(self.options) | ({"tokenizer": self.extended_tokenizer} if self.extended_tokenizer else {})
        for name in (*names, "adapter", "out", "pipe-log"):
            value = values.get(name.replace("-", "_"))
            words += [f"--{name}={own}" for own in (value if isinstance(value, list) else [value]) if own is not None]
        return words
