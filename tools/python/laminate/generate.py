"""`laminate generate`, on text."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from typing import IO

from laminate.data.examples import Chat
from laminate.data.samples import Labeller
from laminate.data.vocabulary import Vocabulary
from laminate.report import BadRow, Refusal, Report


def encode(vocabulary: Vocabulary, prompt: str, labeller: Labeller | None) -> list[int]:
    """The prompt's tokens; with a labeller, as a question in its chat template."""
    if labeller:
        question = {"role": "user", "content": prompt}
        try:
            prompt = labeller.template.render(Chat([question]), ask=True)
            labeller.chat(Chat([question, {"role": "assistant", "content": "a"}]), "")  # to learn how an answer ends
        except BadRow as fault:
            raise Refusal(f"--prompt {fault}") from None
    ids = vocabulary.encode([prompt])[0].ids
    ids = ids if labeller else vocabulary.opening(ids) + ids
    if not ids:
        raise Refusal("--prompt is empty")
    return ids


def tokens_of_line(output: IO[str]) -> Iterator[int]:
    """The numbers on the program's next line, as they come. It ends the line unless it fails."""
    digits = ""
    while character := output.read(1):
        if character.isdigit():
            digits += character
            continue
        if digits:
            yield int(digits)
        if character == "\n":
            return
        digits = ""
    raise EOFError


def print_growing(vocabulary: Vocabulary, start: list[int], added: Iterator[int]) -> None:
    """Prints a text as its tokens come. A character whose bytes span several tokens waits for the last of them."""
    tokens, shown = list(start), ""
    for token in added:
        tokens.append(token)
        text = vocabulary.decode(tokens, special=False).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[len(shown) :], end="", flush=True)
        shown += text[len(shown) :]
    # Some tokenizers replace a whole run of bytes, shown ones included, if it ends within a character.
    text = vocabulary.decode(tokens, special=False)
    print(text[len(shown) :] if text.startswith(shown) else "\N{REPLACEMENT CHARACTER}")


def prompt_options(
    vocabulary: Vocabulary, prompts: list[str], *, chat: bool, template: str | None
) -> tuple[list[list[int]], dict[str, list[int]]]:
    """Each prompt's tokens, and by name the program's options that give them and the end tokens."""
    labeller = Labeller(vocabulary, template, Report()) if chat else None
    encoded = [encode(vocabulary, prompt, labeller) for prompt in prompts]
    stop = {vocabulary.end_token(), *(labeller.end_tokens if labeller else ())}
    ids = [token for own in encoded for token in own]
    return encoded, {"ids": ids, "lengths": list(map(len, encoded)), "stop": sorted(stop)}


def words_of(lists: dict[str, list[int]], prefix: str) -> list[str]:
    return [f"{prefix}{name}={','.join(map(str, numbers))}" for name, numbers in lists.items()]


def generate(
    command: list[str], vocabulary: Vocabulary, prompts: list[str], *, chat: bool, template: str | None
) -> None:
    """Runs `command` on the prompts' tokens. Prints the texts that it continues, or with `chat` the answers."""
    if template and not chat:
        raise Refusal("--chat-template applies only with --chat")
    encoded, lists = prompt_options(vocabulary, prompts, chat=chat, template=template)
    with subprocess.Popen([*command, *words_of(lists, "--")], stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout
        with contextlib.suppress(EOFError):
            for ids in encoded:
                added = (token for token in tokens_of_line(program.stdout) if token not in lists["stop"])
                print_growing(vocabulary, [] if chat else ids, added)
    if program.returncode != 0:
        sys.exit(program.returncode)
