"""The `laminate` that pip installs. It turns hub names into folders and text into tokens, then becomes the program."""

import argparse
import importlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from laminate.call import Call
from laminate.data import cache
from laminate.data.files import TOKEN_FILES, list_files, suffix_of
from laminate.data.recipe import Recipe
from laminate.plot import plot
from laminate.program import PACKAGE, PREFIX, find_program
from laminate.report import Refusal, Report, run_program

HELP = """\
With text:
  data show                   Print what training would see of some data
  plot                        Plot a run's log
  --prefix                    Print the folder to add to CMAKE_PREFIX_PATH, for the C++ headers"""


def say(text: object) -> None:
    """Only on the first of several ranks."""
    if all(os.environ.get(name, "0") == "0" for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")):
        print(text, end="", file=sys.stderr, flush=True)


def become(program: str, words: list[str]) -> NoReturn:
    """Replaces this process, so that signals and MPI reach the program itself."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *words])


def tokenized(names: list[Path], recipe: Recipe) -> Path | None:
    """The cache's entry for these files, or None if they hold tokens already."""
    report = Report()
    files = list_files(names, report)
    if all(suffix_of(file) in TOKEN_FILES for file in files):
        return None
    if any(suffix_of(file) in TOKEN_FILES for file in files):
        raise Refusal("the data's files must all hold tokens, or all hold text")
    entry = cache.prepared(files, recipe)
    say(f"{report}{(entry / cache.REPORT).read_text('utf-8')}")
    return entry


def prepare_data(call: Call) -> None:
    """Replaces the options that name text with token files. With no tokenizer, the program reads text as bytes."""
    options, entries = call.options, list[Path]()
    held_out = getattr(options, "eval_data", [])
    if getattr(options, "eval_split", None) and held_out:
        raise Refusal("--eval-split and --eval-data both give the held-out data; choose one")
    if tokenizer := call.tokenizer():
        recipe = call.recipe(tokenizer)
        if entry := tokenized(options.data, recipe):
            entries.append(entry)
            options.data = [entry / cache.DATA]
            if recipe.eval_split:
                options.eval_data = [entry / cache.HELD_OUT]
        if entry := tokenized(held_out, recipe):
            entries.append(entry)
            options.eval_data = [entry / cache.DATA]
    for action in [] if entries else call.text_options:
        if getattr(options, action.dest):
            raise Refusal(f"{action.option_strings[0]} applies only to text, with a model that has a tokenizer")


def python_command(module: str, path: Path) -> str:
    """A shell command. `python -m` imports from the current folder, where a user's file could hide a module."""
    words = shlex.join([sys.executable, "-m", f"laminate.{module}", str(path.absolute())])
    return f"cd {shlex.quote(str(PACKAGE.parent))} && exec {words}"


def prepare_samples(call: Call) -> None:
    """Gives the program the prompts as tokens, and has its log read for their continuations."""
    options, tokenizer = call.options, call.tokenizer()
    if not (options.sample_prompt and tokenizer):
        if options.sample_chat:
            raise Refusal("--sample-chat needs --sample-prompt, and a model with a tokenizer")
        return
    from laminate.data.vocabulary import Vocabulary
    from laminate.generate import prompt_options, words_of

    asked = {"chat": options.sample_chat, "template": options.chat_template}
    _, lists = prompt_options(Vocabulary(tokenizer), options.sample_prompt, **asked)
    call.rest += words_of(lists, "--sample-")
    call.given |= {f"sample-{name}": None for name in lists}
    options.sample_prompt = None
    passed_on = f"| ({options.pipe_log}\n)" if options.pipe_log else ">/dev/null"
    options.pipe_log = f"({python_command('log_samples', tokenizer)}) {passed_on}"


def show_data(call: Call) -> None:
    from laminate.data.prepare import Preparation
    from laminate.data.show import show

    if call.rest or not call.options.data or not (call.options.model or call.options.tokenizer):
        call.parser.error(f"unrecognized arguments: {' '.join(call.rest)}" if call.rest else "give --model and --data")
    if not (tokenizer := call.tokenizer()):
        raise Refusal(f"--model {call.options.model} has no tokenizer; name one with --tokenizer")
    report = Report(skip_bad=call.options.skip_bad)
    show(Preparation(list_files(call.options.data, report), call.recipe(tokenizer), report), call.options.examples)


def check_options(program: str, call: Call) -> None:
    """Has the program refuse a mistyped option now, before the download and the data take their time."""
    words = call.words("model", "data", "eval-data", "prompt", "sample-prompt")
    words += ["--eval-data=split"] if getattr(call.options, "eval_split", None) else []
    if status := subprocess.run([program, "--parse-only", *words], check=False).returncode:
        sys.exit(status)


def recording_word(call: Call) -> str:
    """The program's option that has it record the front's options too."""
    with tempfile.TemporaryFile() as file:  # too long, at times, for a command line
        file.write(json.dumps(call.given, ensure_ascii=False).encode(errors="replace"))
        file.flush()
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return f"--record=/dev/fd/{descriptor}"


def run_verb(call: Call) -> None:
    options = call.options
    if options.help:
        if call.verb != "data show":
            subprocess.run([find_program(options.laminate), call.verb, "--help"], check=False)
            call.parser.usage = argparse.SUPPRESS
        call.parser.print_help()
        return
    if call.verb == "data show":
        call.resolve_names()
        show_data(call)
        return
    program = find_program(options.laminate)
    check_options(program, call)
    call.resolve_names()
    if call.verb == "train" and options.tensorboard:
        importlib.import_module("laminate.events")  # so that a missing package is reported now
        options.pipe_log = python_command("events", Path(options.out, "tensorboard"))
    if options.model and call.verb == "generate":
        if options.prompt is not None and (tokenizer := call.tokenizer()):
            from laminate.data.vocabulary import Vocabulary
            from laminate.generate import generate

            command = [program, *call.words("model")]
            generate(command, Vocabulary(tokenizer), options.prompt, chat=options.chat, template=options.chat_template)
            return
        if options.chat or options.chat_template or options.tokenizer:
            raise Refusal("--chat, --chat-template and --tokenizer need --prompt, and a model with a tokenizer")
    elif options.model and call.verb != "export":
        prepare_data(call)
        if call.verb != "eval":
            prepare_samples(call)
    exported = ["tokenizer"] if call.verb in ("train", "plan", "export") else []
    words = call.words("model", "data", "eval-data", "seq", "prompt", "sample-prompt", "vocabulary", *exported)
    become(program, words + ([recording_word(call)] if call.verb == "train" else []))


def run(words: list[str]) -> None:
    if words[:1] == ["plot"]:
        plot("laminate plot", words[1:])
    elif words[:1] == ["data"]:
        if words[1:2] != ["show"]:
            raise Refusal("the one command on data is: laminate data show --model M --data FILE...")
        run_verb(Call("data show", words[2:]))
    elif words and words[0] in ("train", "eval", "plan", "generate", "export"):
        run_verb(Call(words[0], words[1:]))
    elif words == ["--prefix"]:
        print(PREFIX)
    elif words in (["-h"], ["--help"]):
        subprocess.run([find_program(), "--help"], check=False)
        print(HELP)
    else:
        become(find_program(), words)


def main() -> None:
    run_program("laminate", lambda: run(sys.argv[1:]))
