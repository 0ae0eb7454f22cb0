"""text.py and plot_log.py."""

import contextlib
import io
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

from laminate.generate import print_growing
from support import DATA, DECODERS, PROGRAM, execute, read_tensors
from text_support import CHATML, WORDS, TextCase, chat

TOOLS = Path(__file__).parents[2] / "examples" / "tools"
# Like Mistral's, it moves the system prompt to the last user turn, so a prefix renders unlike the whole.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}user {% if loop.revindex <= 2 %}{{ messages[0].content }} "
    "{% endif %}{{ m.content }} {% else %}{{ m.content }}{{ eos_token }} {% endif %}{% endfor %}"
)


def trained_words(columns):
    return " ".join(WORDS[label] for label in columns["labels"] if label != -100)


class Scripts(TextCase):
    def tool(self, script, *words, **settings):
        return execute([sys.executable, "-E", "-B", TOOLS / script, *map(str, words)], **settings)

    def test_text_becomes_a_stream_of_documents(self):
        model, path = self.word_model(), self.file("in.jsonl", '\ufeff{"text": "a b"}\r\n\r\n{"text": "c"}\r\n')
        columns = self.convert("tokenize", model, path, "--separate")
        self.assertEqual(columns, {"input_ids": [6, 7, 2, 8, 2], "position_ids": [0, 1, 2, 0, 1]})
        self.assertEqual(self.convert("tokenize", model, self.file("in.txt", "a\r\nd")), {"input_ids": [6, 9, 2]})

    def test_a_pipe_is_read_whole_into_a_file_that_others_can_read(self):
        out = self.folder / "out.safetensors"
        words = ["tokenize", "--model", self.word_model(), "--out", out, "/dev/stdin"]
        self.tool("text.py", *words, input="a b " * 50_000, umask=0o022)
        self.assertEqual(read_tensors(out)["input_ids"][2], [6, 7] * 50_000 + [2])
        self.assertEqual(out.stat().st_mode & 0o777, 0o644)

    def test_a_bad_output_or_a_missing_package_is_named_before_any_work(self):
        words = ["tokenize", "--model", self.folder, "--out", self.folder / "absent/out.safetensors", "/dev/stdin"]
        result = self.tool("text.py", *words)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, r"^text.py: --out .*absent.* a folder that exists")
        bare = execute([sys.executable, "-E", "-S", "-B", TOOLS / "text.py", *words])
        self.assertRegex(bare.stderr, r"^text.py: .* pip install -r .*requirements.txt\n$")

    def test_every_assistant_turn_and_its_end_are_trained_on(self):
        line = chat("system:d", "user:a", "assistant: a b", "user:a b", "assistant:c")
        for template in (CHATML, MOVING):
            model = self.word_model(template)
            columns = self.convert("chat", model, self.file("in.jsonl", f"{line}\n{line}\n"), "--seq", 64)
            self.assertEqual(trained_words(columns), "a b <end> c <end> a b <end> c <end>")
            self.assertEqual(self.score(model=model, data=self.folder / "out.safetensors")["tokens"], 10)

    def test_truncated_samples_are_reported(self):
        lines = [
            chat("user:a", "assistant:b"),
            chat("user:a", "assistant:b c d a b"),
            chat("user:a a a a a a a", "assistant:b"),
        ]
        columns = self.convert("chat", self.word_model(), self.file("in.jsonl", "\n".join(lines)), "--seq", 8)
        self.assertEqual(trained_words(columns), "b <end> b c d")
        self.assertRegex(self.said, r"truncated 1 .*in.jsonl:2")
        self.assertRegex(self.said, r"left out 1 .*in.jsonl:3")

    def test_generation_stops_at_the_end_token(self):
        model, options = self.word_model(), {"tokens": 200, "temperature": 5, "device": "cpu"}
        flags = [f"--{name}={value}" for name, value in options.items()]
        for ids, prompt, shown in [("6,7", [], ["a", "b"]), ("1,3,6,7,2,1,4", ["--chat"], [])]:
            added = self.succeed("generate", model=model, ids=ids, **options).stdout.split(",")
            words = [WORDS[i] for i in map(int, added[: added.index("2")]) if i < len(WORDS) and i != 1]
            given = ["--model", model, "--laminate", PROGRAM, "--prompt", "a b", *prompt, *flags]
            self.assertEqual(self.tool("text.py", "generate", *given).stdout.split(), [*shown, *words])

    def test_text_is_printed_in_whole_characters(self):
        def decode(tokens, **_):  # as byte-fallback tokenizers do
            try:
                return bytes(tokens).decode()
            except UnicodeDecodeError:
                return "\ufffd" * len(tokens)

        for count, text in [(6, "é😀\n"), (8, "é😀\ufffd\n")]:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                print_growing(SimpleNamespace(decode=decode), [], iter("é😀😀".encode()[:count]))
            self.assertEqual(printed.getvalue(), text)

    def test_an_installed_script_finds_the_installed_program(self):
        script = shutil.copytree(TOOLS, self.folder / "share/laminate/tools") / "text.py"
        words = ["generate", "--model", self.word_model(), "--prompt", "a", "--tokens", 1, "--device", "cpu"]
        self.assertIn("--laminate", self.tool(script, *words, "--laminate", self.folder / "absent").stderr)
        (self.folder / "bin").mkdir()
        (self.folder / "bin/laminate").symlink_to(PROGRAM)
        self.assertEqual(self.tool(script, *words).stdout.split()[:1], ["a"])

    def test_a_log_is_plotted(self):
        run = self.train(model=DECODERS / "llama", data=DATA, eval_data=DATA, steps=3, batch=2)
        self.assertEqual(self.tool("plot_log.py", run).returncode, 0)
        self.assertEqual((run / "log.png").read_bytes()[1:4], b"PNG")
