"""The `laminate` that pip installs. It turns hub names into folders and text into tokens, then becomes the program."""

import argparse
import importlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from laminate import model_facts
from laminate.call import Call
from laminate.data import cache
from laminate.data.files import COMPRESSIONS, holds_tokens, list_files, suffix_of
from laminate.data.recipe import Recipe
from laminate.data.token_file import stream_length
from laminate.plot import plot
from laminate.program import PACKAGE, PREFIX, find_program
from laminate.report import Refusal, Report, printable, run_program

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
    if holds_tokens(files):
        return None
    entry = cache.prepared(files, recipe)
    say(f"{report}{(entry / cache.REPORT).read_text('utf-8')}")
    return entry


def expect_bytes(call: Call, names: list[Path]) -> None:
    """With no tokenizer, the program reads text as it is stored."""
    files = list_files(names, Report(), as_bytes=True)
    for file in [] if holds_tokens(files) else files:
        is_encoded = file.suffix.lower() in COMPRESSIONS or suffix_of(file) == ".parquet"
        if is_encoded or not file.is_file() or not model_facts.reads_bytes(call.options.model):
            raise call.no_tokenizer(file)


def long_enough(call: Call, tokens: Path, name: str) -> list[Path]:
    """Refuses a short stream by the user's `name` for it, where the program would name the cache's file."""
    seq = call.options.seq or model_facts.stream_row(call.options.model)
    if (length := stream_length(tokens)) is not None and length <= seq:
        raise Refusal(f"--seq is {seq}, but {name} has only {length} tokens")
    return [tokens]


def prepare_data(call: Call) -> None:
    """Replaces the options that name text with token files."""
    options, entries = call.options, list[Path]()
    held_out = getattr(options, "eval_data", [])
    data_name, held_out_name = (printable(" ".join(map(str, names))) for names in (options.data, held_out))
    if tokenizer := call.tokenizer():
        recipe = call.recipe(tokenizer)
        if entry := tokenized(options.data, recipe):
            entries.append(entry)
            name = f"what --eval-split leaves of {data_name}" if recipe.eval_split else data_name
            options.data = long_enough(call, entry / cache.DATA, name)
            if recipe.eval_split:
                name = f"what --eval-split holds out of {data_name}"
                options.eval_data = long_enough(call, entry / cache.HELD_OUT, name)
        if entry := tokenized(held_out, recipe):
            entries.append(entry)
            options.eval_data = long_enough(call, entry / cache.DATA, held_out_name)
    else:
        expect_bytes(call, options.data)
        expect_bytes(call, held_out)
    for action in [] if entries else call.text_options:
        if getattr(options, action.dest):
            name = action.option_strings[0]
            raise Refusal(f"{name} applies only to text") if tokenizer else call.no_tokenizer(name)


def python_command(module: str, path: Path) -> str:
    """A shell command. `python -m` imports from the current folder, where a user's file could hide a module."""
    words = shlex.join([sys.executable, "-m", f"laminate.{module}", str(path.absolute())])
    return f"cd {shlex.quote(str(PACKAGE.parent))} && exec {words}"


def prepare_samples(call: Call) -> None:
    """Gives the program the prompts as tokens, and has its log read for their continuations."""
    options, tokenizer = call.options, call.tokenizer()
    if not options.sample_prompt:
        if options.sample_chat:
            raise Refusal("--sample-chat needs --sample-prompt")
        return
    if not tokenizer:
        if options.sample_chat or not model_facts.reads_bytes(options.model):
            raise call.no_tokenizer("--sample-chat" if options.sample_chat else "--sample-prompt")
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

    options = call.options
    if not options.data or not (options.model or options.tokenizer):
        call.parser.error("give --model and --data")
    if call.rest:
        check_options(find_program(options.laminate), call)
    call.resolve_names()
    if not (tokenizer := call.tokenizer()):
        raise call.no_tokenizer("data show")
    for title, names in (("", options.data), ("\n══ --eval-data\n", options.eval_data)):
        if names:
            print(title, end="")
            report = Report(skip_bad=options.skip_bad)
            if holds_tokens(files := list_files(names, report)):
                print(f"{files[0]} holds tokens, which pass through as they are")
            else:
                show(Preparation(files, call.recipe(tokenizer), report), options.examples)


def check_options(program: str, call: Call) -> None:
    """Has the program refuse a mistyped option now, before the download and the data take their time."""
    words = call.words("model", "data", "eval-data", "prompt", "sample-prompt")
    words += ["--eval-data=split"] if getattr(call.options, "eval_split", None) else []
    words += ["--model=unused"] if call.verb == "data show" and not call.options.model else []
    result = subprocess.run([program, "--parse-only", *words], stderr=subprocess.PIPE, check=False)
    if result.returncode:
        said = result.stderr.decode(errors="replace")
        sys.stderr.write(said.replace("requires --eval-data", "requires --eval-data or --eval-split"))
        if call.has_config and call.verb in ("eval", "generate", "export"):
            sys.stderr.write(f"A --config of {call.verb} takes only its own options, and not those of train.\n")
        sys.exit(result.returncode)


def print_help(call: Call) -> None:
    """The program's options, but for those that the front describes, and then the front's."""
    if call.verb == "data show":
        call.parser.epilog = "It also takes the other options of train, and checks them."
    else:
        call.parser.usage = argparse.SUPPRESS
        text = subprocess.check_output([find_program(call.options.laminate), call.verb, "--help"], text=True)
        text = re.sub(r"(?ms)^\[Option Group: Prompt\].*?Options:", "In place of --prompt:", text)
        own = "|".join(re.findall(r"^  (--[\w-]+)", call.parser.format_help(), re.MULTILINE))
        print(re.sub(rf"(?m)^ +({own}) .*\n( {{20,}}\S.*\n)*", "", text).rstrip(), end="\n\n")
    call.parser.print_help()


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
        print_help(call)
        return
    if call.verb == "data show":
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
        if options.prompt is None:
            if options.chat or options.chat_template or options.tokenizer:
                raise Refusal("--chat, --chat-template and --tokenizer need --prompt")
        elif options.chat or options.chat_template or not model_facts.reads_bytes(options.model):
            raise call.no_tokenizer("--chat" if options.chat or options.chat_template else "--prompt")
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
