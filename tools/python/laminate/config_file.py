"""--config FILE: options in YAML or JSON. Values stay as spelt, so 1.10 or 010 cannot become another number."""

import argparse
import json
import re
from pathlib import Path

import yaml

from laminate.report import Refusal, printable

RECORD, LOG = "options.json", "log.jsonl"  # in a run's folder
# An option on the command line also replaces the file's rival of it.
RIVALS = [
    {"resume", "overwrite"},
    {"eval-data", "eval-split"},
    {"prompt", "ids"},
    {"step", "best"},
    {"tensorboard", "pipe-log"},
]


def spelt(node: yaml.Node | None, *, is_root: bool = False) -> object:
    """A YAML node with its scalars as text, its nulls as None, and its own mapping as a tuple of pairs.

    Inner mappings, which no option takes, are not entered: aliases can make them exponentially large.
    """
    if isinstance(node, yaml.MappingNode):
        return tuple((spelt(key), spelt(value)) for key, value in node.value) if is_root else {}
    if isinstance(node, yaml.SequenceNode):
        return [own.value if isinstance(own, yaml.ScalarNode) else {} for own in node.value]
    return None if node is None or node.tag.endswith(":null") else node.value


def load(path: Path) -> object:
    """A mapping is a tuple of pairs, so that a repeated key shows."""
    kind = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if kind == "JSON":
            return json.loads(path.read_bytes(), object_pairs_hook=tuple, parse_float=str, parse_int=str)
        return spelt(yaml.compose(path.read_bytes(), yaml.SafeLoader), is_root=True)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise Refusal(f"--config {path} is not {kind}: {printable(' '.join(str(error).split()))}") from None


def word_of(name: str, value: object, path: Path) -> str:
    value = str(value).lower() if isinstance(value, bool) else value
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise Refusal(f"--config {path}: {name} must be a number, text, true or false, or a list of those")
    if not value:
        raise Refusal(f"--config {path}: {name} has an empty value")
    return f"--{name}={Path(value).expanduser() if value.startswith('~/') else value}"


def read_options(path: Path) -> dict[str, list[str]]:
    """By each option's name, its words on a command line."""
    pairs = load(path)
    if not isinstance(pairs, tuple):
        raise Refusal(f"--config {path} must map options to values, as in lr: 1e-4")
    options: dict[str, list[str]] = {}
    for key, value in pairs:
        name = str(key).lower().replace("_", "-").removeprefix("--")
        if name == "config" or not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            raise Refusal(f"--config {path}: {printable(name)} is not an option that a file can give")
        if name in options:
            raise Refusal(f"--config {path} gives {name} twice")
        values = value if isinstance(value, list) else [] if value is None else [value]
        options[name] = [word_of(name, own, path) for own in values]
    if path.name == RECORD and path.with_name(LOG).exists():  # it stands for its run, wherever that is by now
        options.setdefault("out", [f"--out={path.parent}"])
    return options


def with_config(words: list[str]) -> list[str]:
    """Replaces each --config with its options, but for those that the command line or a later file gives."""
    parser = argparse.ArgumentParser("laminate", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, action="append", default=[], metavar="FILE")
    found, words = parser.parse_known_args(words)
    given = {word[2:].partition("=")[0] for word in words if word.startswith("--")}
    for path in reversed(found.config):
        given = given.union(*(rivals for rivals in RIVALS if rivals & given))
        options = read_options(path)
        words += [word for name, own in options.items() if name not in given for word in own]
        given |= options.keys()
    return words
