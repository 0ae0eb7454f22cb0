"""The `laminate` that pip installs."""

import contextlib
import gzip
import io
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from laminate import front, model_facts
from laminate.report import Refusal
from support import DATA, PROGRAM, execute, log_of, read_tensors, saved_steps, weights_of
from tensorboardX.proto.event_pb2 import Event
from text_support import CHATML, AutoTokenizer, TextCase, chat

ROOT = Path(__file__).parents[2]
CHATS = "\n".join(chat(f"user:{'a ' * (i % 5)}b", f"assistant:{'c ' * (i % 3)}d") for i in range(40))


def events_in(folder):
    """For each file, oldest first: the step from which it replaces earlier files, and its values by tag and step."""
    for file in sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime_ns):
        raw, events = file.read_bytes(), []
        while raw:  # a length and an event, each with a checksum of 4 bytes
            (length,) = struct.unpack_from("<Q", raw)
            events.append(Event.FromString(raw[12 : 12 + length]))
            raw = raw[16 + length :]
        (start,) = (event.step for event in events if event.HasField("session_log"))
        yield start, {(own.tag, event.step): own.simple_value for event in events for own in event.summary.value}


class Front(TextCase):
    def setUp(self):
        super().setUp()
        patch = mock.patch.dict(os.environ, LAMINATE_CACHE=str(self.folder / "cache"))
        patch.start()
        self.addCleanup(patch.stop)
        self.model, self.data = self.word_model(), self.file("chats.jsonl", CHATS)

    def front(self, *words):
        """What it prints, with the program that it would become run as a child. `self.words` are that one's."""

        def become(program, words):
            self.words = dict(word.split("=", 1) for word in words if "=" in word)
            result = execute([program, *words], close_fds=False)
            self.assertEqual(result.returncode, 0, result.stderr)
            print(result.stdout, result.stderr)

        self.out = out = io.StringIO()
        with (
            mock.patch.object(front, "become", become),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(out),
        ):
            front.run([*map(str, words), f"--laminate={PROGRAM}"])
        return out.getvalue()

    def run_on(self, *words, model=None):
        model = model or self.model
        return self.front(
            "train", "--model", model, "--device=cpu", "--out", self.folder / "run", "--overwrite", *words
        )

    def test_conversations_train_as_their_token_file_does(self):
        said = self.run_on("--data", self.data, "--seq", 32, "--batch", 2)
        self.assertIn("40 samples of 8 to 14 tokens (median 11, 95th percentile 13); 119 of 439 tokens", said)
        self.convert("chat", self.model, self.data, "--seq=32")
        by_hand = self.train(model=self.model, data=self.folder / "out.safetensors", batch=2)
        self.assertEqual(weights_of(self.folder / "run"), weights_of(by_hand))

    def test_an_adapter_trains_on_text_and_brings_its_tokenizer(self):
        self.run_on("--data", self.data, "--lora", 2, "--lr", 0.05, "--merge")
        run = self.folder / "run"

        def loss(model, *words):
            said = self.front("eval", "--model", model, "--device=cpu", "--data", self.data, *words)
            return float(re.search(r'"loss": ?([\d.]+)', said)[1])

        before = loss(self.model)
        for file in self.model.glob("tokenizer*"):
            file.unlink()
        after = loss(self.model, "--adapter", run / "adapter")
        self.assertLess(after, before - 0.01)
        self.assertAlmostEqual(after, loss(run / "model"), places=4)

    def test_the_cache_follows_the_data_the_tokenizer_and_the_settings(self):
        def entry(*words):
            said = self.front("plan", "--model", self.model, "--device=cpu", "--data", self.data, *words)
            self.assertIn("samples of", said)
            path = Path(self.words["--data"])
            return path, path.stat().st_mtime_ns

        entries = [entry(), entry("--seq=20"), entry("--no-pack")]
        self.assertEqual(entry(), entries[0])
        self.file("chats.jsonl", CHATS.replace("c d", "d c"))
        entries.append(entry())
        (self.model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} <end>{% endfor %}")
        entries.append(entry())
        self.assertEqual(len({path.read_bytes() for path, _ in entries}), len(entries))

    def test_a_split_divides_samples_and_streams_without_loss(self):
        def parts(data, column):
            self.run_on("--data", data, "--eval-split=0.1", "--seq=16", "--steps=1")
            self.assertIn("eval_loss", log_of(self.folder / "run")[0])
            return [read_tensors(self.words[option])[column][2] for option in ("--data", "--eval-data")]

        self.assertEqual([labels.count(2) for labels in parts(self.data, "labels")], [36, 4])
        self.assertEqual(parts(self.file("a.txt", "a " * 180 + "b " * 19), "input_ids"), [[6] * 180, [7] * 19 + [2]])

    def test_token_files_pass_through_and_no_option_is_ignored(self):
        self.run_on("--data", DATA, "--steps=1")
        self.assertEqual(self.words["--data"], str(DATA))
        self.assertIn("in 2 files", self.run_on(f"--data={DATA}", DATA, "--steps=1"))
        self.assertIn("-x", self.front("generate", "--model=tiny", "--device=cpu", "--tokens=1", "--prompt", "-x"))
        for words, why in [
            (["--data", DATA, "--eval-split=0.1"], "--eval-split applies only to text"),
            (["--data", DATA, "--eval-data", self.data, "--eval-split=0.1"], "choose one"),
            (["--data", self.data, "--eval-split=0.001"], "too small"),
            (["--data", self.data, DATA], "all hold tokens"),
            (["--data", self.data, self.file("a.txt", "a")], "a.txt mixes plain text"),
            (["--data", self.file("a.txt", "a"), "--no-pack"], "--no-pack does not apply"),
        ]:
            with self.assertRaisesRegex(Refusal, why):
                self.run_on(*words)

    def test_an_export_has_its_tokenizer_and_stops_where_it_was_taught(self):
        base = self.word_model(eos_token="<s>", eos_token_id=1)
        (bare := self.folder / "bare").mkdir()
        config = self.file("bare/config.json", (base / "config.json").read_text())
        for model, words in [(base, []), (base / "config.json", []), (config, ["--tokenizer", base])]:
            self.run_on("--data", self.data, "--steps=1", "--seq=16", *words, model=model)
            self.front("export", "--run", self.folder / "run", "--out", bare / "export", "--overwrite")
            for export in (self.folder / "run/model", bare / "export"):
                self.assertEqual((export / "tokenizer.json").read_text(), (base / "tokenizer.json").read_text())
                self.assertEqual(json.loads((export / "generation_config.json").read_text())["eos_token_id"], [1, 2])
        self.assertIn("it has no tokenizer", self.run_on("--data", DATA, "--steps=1", model=config))

    def test_options_come_from_a_file_and_the_record_repeats_the_run(self):
        data = self.file("table.csv", "q,r\n" + "a b,c d\nb,d\n" * 10)
        config = f"""
            model: {self.model}
            data: [{data}]
            columns: prompt=q,completion=r
            eval_split: 0.2
            Seq: 16
            lr: 1e-2
            betas: [0.8, 0.9]
            steps: 010
            seed: 5
            no-shuffle: yes
            keep-best: false
            no-pack: Off
            warmup:
            device: cpu
            resume: true"""
        file = self.file("job.yaml", "\ufeff" + config.replace("\n", "\r\n"))
        self.front("train", "--config", file, "--seed=7", "--overwrite", "--out", first := self.folder / "first")
        words = ["--columns=prompt=q,completion=r", "--eval-split=0.2", "--seq=16", "--lr=0.01", "--betas=0.8,0.9"]
        self.run_on("--data", data, *words, "--steps=10", "--seed=7", "--no-shuffle")
        self.front("train", "--config", first / "options.json", "--out", again := self.folder / "again")
        self.assertEqual(len(log_of(again)), 10)
        self.assertEqual(weights_of(first), weights_of(self.folder / "run"))
        self.assertEqual(weights_of(again), weights_of(first))
        record = json.loads((first / "options.json").read_text())
        self.assertEqual(record["data"], [str(data)])
        moved = first.rename(self.folder / "moved")
        (moved / "options.json").write_text(json.dumps(record, indent="\t"))
        self.front("train", "--config", moved / "options.json", "--resume", "--steps=11")
        self.assertEqual((len(log_of(moved)), first.exists()), (11, False))

    def test_bad_options_are_refused_before_the_data_is_prepared(self):
        for text, why in [
            ("lr: 1\nLR: 2", "job.yaml gives lr twice"),
            ("lr: {a: 1}", "job.yaml: lr must be a number"),
            ("lr: [1", "is not YAML"),
            ("lr = 1", "must map options to values"),
            ("data:\n- a\n-", "data has an empty value"),
            ("add-tokens: <a> <b>", "must be one token"),
            ("config: job.yaml", "not an option that a file can give"),
        ]:
            with self.assertRaisesRegex(Refusal, why):
                self.run_on("--data", self.data, "--config", self.file("job.yaml", text))
        for text in ("learning_rate: 1", "clip: off", "warmpu: false", "skip-bad: maybe", "seq: [1, 2]"):
            with self.assertRaisesRegex(SystemExit, "2"):
                self.run_on("--data", self.data, "--config", self.file("job.yaml", text))
        with self.assertRaisesRegex(SystemExit, "2"):
            self.run_on("--data", "")
        self.assertFalse((self.folder / "cache").exists())

    def test_tensorboard_gets_the_log_and_a_resumed_run_replaces_from_its_step(self):
        run = self.folder / "run"
        words = ["--model", self.model, "--data", DATA, "--eval-data", DATA, "--out", run, "--tensorboard"]
        self.front("train", "--device=cpu", *words, "--steps=2")
        (older,) = (run / "tensorboard").iterdir()
        older.rename(older.with_suffix(".older"))  # the names count whole seconds
        self.front("train", "--device=cpu", *words, "--steps=3", "--resume")
        (first, early), (second, late) = events_in(run / "tensorboard")
        self.assertEqual((first, second), (0, 3))
        logged = {(key, line["step"]): line[key] for line in log_of(run) for key in line if key != "step"}
        logged["eval_loss", 0] = logged.pop(("initial_eval_loss", 1))
        self.assertEqual(early | late, {at: struct.unpack("f", struct.pack("f", logged[at]))[0] for at in logged})

    def test_a_base_model_is_given_a_template_and_new_tokens(self):
        base, run = self.word_model(chat_template=None), self.folder / "run"
        template = self.file("own.jinja", CHATML.replace("<s>", "{{ '<|' + 'go|>' }}").replace("<end>", "<|halt|>"))
        words = [f"word{letter}" for letter in "abcdefghijklm"]
        data = self.file("new.jsonl", chat("user:a", "assistant:wordm wordl"))
        options = ["--data", data, "--chat-template", template, "--add-tokens", *words, "<|go|>", "<|halt|>", "<s>"]
        self.assertIn("⟦wordm wordl <|halt|>⟧", self.front("data", "show", "--model", base, *options))
        sampling = ["--eval-data", data, "--sample-chat", "--sample-prompt=a", "--sample-temperature=0"]
        said = self.run_on(*options, *sampling, "--tensorboard", "--seq=16", "--steps=40", "--lr=0.03", model=base)
        self.assertIn("gains 2 tokens", said)
        self.assertIn('step 40: sample 1: "wordm wordl"', said)
        self.assertTrue(any((run / "tensorboard").iterdir()))
        self.assertNotIn("sample-ids", json.loads((run / "options.json").read_text()))
        tokenizer = AutoTokenizer.from_pretrained(run / "model")
        self.assertEqual(tokenizer.encode("<s> wordm <|halt|>"), [1, 22, 24])
        self.assertEqual(tokenizer.decode([22, 23, 24], skip_special_tokens=True), "wordm")
        self.assertEqual(tokenizer.chat_template, template.read_text())
        self.assertIn(24, json.loads((run / "model/generation_config.json").read_text())["eos_token_id"])
        asked = ["--chat", "--prompt=a", "--temperature=0", "--device=cpu"]
        self.assertEqual(self.front("generate", "--model", run / "model", *asked), "wordm wordl\n")
        self.assertEqual(self.front("generate", "--model", run / "model", *asked, "--prompt=a"), "wordm wordl\n" * 2)
        shutil.rmtree(self.folder / "cache")
        self.front("export", "--run", run, "--out", again := self.folder / "again", "--tokenizer", base, *options[2:])
        self.assertEqual((again / "tokenizer.json").read_text(), (run / "model/tokenizer.json").read_text())

    def test_a_hub_name_is_downloaded_with_weights_only_if_they_are_needed(self):
        with mock.patch("huggingface_hub.snapshot_download", return_value=self.model) as download:
            for verb, wanted in (("plan", False), ("eval", True)):
                self.front(verb, "--model=someone/some-model", "--device=cpu", "--data", self.data)
                self.assertEqual(download.call_args.args, ("someone/some-model",))
                self.assertEqual("model.safetensors" in download.call_args.kwargs["allow_patterns"], wanted)
                self.assertEqual(self.words["--model"], str(self.model))

    def test_data_is_shown_with_its_trained_tokens_marked(self):
        shown = self.front("data", "show", "--model", self.model, "--data", self.data, "--seq=11", "--examples=2")
        self.assertEqual(re.findall("⟦(.*)⟧", shown), ["d <end>", "c d <end>"])
        self.assertRegex(shown, r"truncated 8 samples .*\n40 samples of 8 to 14 tokens .*rows of 12, with .*% padding")

    def test_data_is_shown_from_the_options_of_a_run(self):
        self.run_on("--data", self.data, "--eval-split=0.25", "--seq=16", "--lr=1e-4", "--steps=1", "--keep-best")
        shown = self.front("data", "show", "--config", self.folder / "run/options.json")
        self.assertEqual(re.findall(r"jsonl:(\d) \(held out\)", shown), ["2"])
        self.assertIn("--eval-split holds out 10 samples", shown)
        rows = sum(read_tensors(self.words[option])["labels"][1][0] for option in ("--data", "--eval-data"))
        self.assertIn(f"{rows} rows of 17", shown)
        other = self.file("other.jsonl", chat("user:a", "assistant:b"))
        job = f"tokenizer: {self.model}\ndata: {self.data}\neval-data: {other}\ntensorboard: true\nlr: 1e-4\n"
        shown = self.front("data", "show", "--config", self.file("job.yaml", job))
        self.assertRegex(shown, "(?s)40 samples.*--eval-data.*⟦b <end>⟧")
        for words, why in [
            (["data", "show", "--config", self.file("job.yaml", job + "warmpu: 1")], "--warmpu"),
            (["eval", "--config", self.folder / "run/options.json"], "--config of eval takes only its own options"),
        ]:
            with self.assertRaisesRegex(SystemExit, "2"):
                self.front(*words)
            self.assertIn(why, self.out.getvalue())

    def test_what_needs_a_tokenizer_says_how_to_get_one(self):
        self.run_on("--data", self.data, "--lora=2", "--merge", "--steps=1", "--seq=16")
        run, bare = self.folder / "run", self.file("bare/config.json", '{"vocab_size": 300}')
        packed, train = self.file("a.JSONL.GZ", gzip.compress(CHATS.encode())), ["train", "--out", run, "--data"]
        self.file("set/a.jsonl", CHATS)
        for model, words, why in [
            (run, ["generate", "--chat", "--prompt=a"], f"give {run}/model$"),
            (run, ["data", "show", "--data", self.data], f"give {run}/model$"),
            (run, [*train, self.data, "--eval-split=0.1"], f"give {run}/model$"),
            (run / "adapter", ["generate", "--chat", "--prompt=a"], "has only an adapter"),
            (bare, ["generate", "--prompt=a"], "--prompt needs a tokenizer.*--tokenizer"),
            (bare, [*train, self.data], "chats.jsonl needs a tokenizer.*--tokenizer"),
            ("135m", [*train, self.data], "chats.jsonl needs a tokenizer.*--tokenizer"),
            ("tiny", [*train, self.file("set/a.txt.gz", "").parent], "a.txt.gz needs a tokenizer"),
            ("tiny", [*train, packed], "a.JSONL.GZ needs a tokenizer.*--tokenizer"),
            ("tiny", [*train, self.data, "--eval-data", self.file("A.PARQUET", "PAR1")], "A.PARQUET needs a tokenizer"),
            ("tiny", [*train, self.file("a.npy.gz", "")], "decompress it"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(Refusal, why):
                self.front(*words, "--model", model)
        self.front("plan", "--model=tiny", "--device=cpu", "--data", self.data)
        self.assertEqual(self.words["--data"], str(self.data))

    def test_what_needs_held_out_data_names_both_ways_to_give_it(self):
        for option in ("--keep-best", "--eval-every=2", "--sample-prompt=a", "--sample-tokens=2"):
            with self.assertRaisesRegex(SystemExit, "2"):
                self.run_on("--data", self.data, option)
            self.assertIn("requires --eval-data or --eval-split", self.out.getvalue())

    def test_a_short_stream_is_refused_by_its_own_name_where_the_program_would_refuse_it(self):
        long, short = self.file("long.txt", "a " * 99), self.file("short.txt", "a b c")
        for words, why in [
            (["--data", short], f"--seq is 4, but {short} has only 4 tokens"),
            (["--data", long, "--eval-data", short], f"but {short} has only 4 tokens"),
            (["--data", long, "--eval-split=0.02"], f"holds out of {long} has only 2 tokens"),
        ]:
            with self.assertRaisesRegex(Refusal, why):
                self.run_on(*words, "--seq=4")
        self.run_on("--data", short, "--seq=3", "--steps=1")
        for model in ("tiny", "135m", str(self.model)):
            said = execute([PROGRAM, "plan", "--device=cpu", "--model", model, "--data", self.words["--data"]]).stderr
            self.assertIn(f"--seq is {model_facts.stream_row(model)},", said)

    def test_a_dash_is_standard_input(self):
        words = [sys.executable, "-m", "laminate", "data", "show", "--model", self.model, "--data", "-"]
        shown = subprocess.check_output([*words, "--format=json"], input=CHATS, text=True)
        self.assertIn("40 samples of 8 to 14 tokens", shown)

    def test_a_name_that_the_hub_lacks_is_refused_in_a_line(self):
        with (
            mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("403.\nAdvice.")),
            self.assertRaisesRegex(Refusal, r"^--model base/model: no such folder, .* \(OSError: 403.\)$"),
        ):
            self.run_on("--data", self.data, model="base/model")

    def test_the_help_has_each_option_once(self):
        for verb in ("train", "eval", "plan", "generate", "export"):
            ours, own = (
                re.findall(r"(?m)^ {2,4}(--[\w-]+)", text)
                for text in (self.front(verb, "--help"), execute([PROGRAM, verb, "--help"]).stdout)
            )
            self.assertEqual(sorted(ours), sorted({*ours, *own}))

    def test_a_signal_reaches_the_run_which_then_resumes(self):
        run = self.folder / "run"
        words = [sys.executable, "-m", "laminate", "train", f"--laminate={PROGRAM}", "--device=cpu", "--seq=16"]
        words += ["--model", self.model, "--data", self.data, "--out", run, "--schedule=constant", "--batch=1"]
        with subprocess.Popen([*words, "--steps=1000000000"], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(log.stat().st_size for log in run.glob("log.jsonl")):
                time.sleep(0.01)
            process.terminate()
        self.assertEqual(process.returncode, 128 + signal.SIGTERM)
        (step,) = saved_steps(run)[-1:]
        self.assertIn(f"resuming after step {step}", execute([*words, f"--steps={step + 1}", "--resume"]).stderr)

    def test_the_package_and_the_scripts_need_the_same_packages(self):
        listed = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
        self.assertEqual(re.findall('"(.*)"', listed), (ROOT / "tools/python/requirements.txt").read_text().split())
