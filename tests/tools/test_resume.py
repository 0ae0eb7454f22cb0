"""Checkpoints, interruptions, and the --out folder."""

import random
import resource
import signal
import subprocess
import time

from support import DATA, DECODERS, Case, command, execute, log_of, read_header, weights_of, write_header

# A tied model, shuffled rows, a decaying rate and stochastic rounding: all the state that there is.
RUN = {"model": DECODERS / "llama3", "data": DATA, "batch": 3, "lr": 0.01, "dtype": "bf16", "deterministic": True}


def history(run):
    return [{key: value for key, value in line.items() if key != "tokens_per_s"} for line in log_of(run)]


class Resume(Case):
    def start(self, out, **options):
        process = subprocess.Popen(command("train", out=out, **RUN | options), stderr=subprocess.DEVNULL)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def wait_for_step(self, process, out, step):
        log = out / "log.jsonl"
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= step):
            time.sleep(0.001)

    def assert_same_run(self, run, unbroken):
        self.assertEqual(weights_of(run), weights_of(unbroken))
        self.assertEqual(history(run), history(unbroken))

    def test_killed_at_any_moment_it_ends_with_the_same_bits(self):
        options, out, draw = {"steps": 400, "save_every": 3, "resume": True}, self.folder / "run", random.Random(0)
        kills = 0
        for step in (0, 1, 4, 40, 90, 91, 200, 400):
            process = self.start(out, **options)
            self.wait_for_step(process, out, step)
            time.sleep(draw.uniform(0, 0.004))
            process.kill()
            kills += process.wait() == -signal.SIGKILL
        self.assertGreater(kills, 0)
        self.assert_same_run(self.train(out=out, **RUN | options), self.train(**RUN | {"steps": 400}))

    def test_8_bit_moments_resume_exactly_and_may_change_their_kind(self):
        for rule in ({}, {"optimizer": "sgd", "momentum": 0.9}, {"dtype": "fp32"}):
            options = RUN | rule | {"schedule": "constant", "moments": "8bit"}
            out = self.train(steps=3, **options)
            self.assert_same_run(self.train(out=out, steps=6, resume=True, **options), self.train(steps=6, **options))
        for steps, moments, dtype in ((8, None, "F32"), (10, "8bit", "I8")):
            result = self.succeed("train", out=out, steps=steps, resume=True, **options | {"moments": moments})
            self.assertIn("--moments was", result.stderr)
            header = read_header(out / "checkpoint.safetensors")[0]
            kinds = {e["dtype"] for name, e in header.items() if name.startswith("moment0/") and len(e["shape"]) == 2}
            self.assertEqual(kinds, {dtype})
        full = log_of(self.train(steps=10, **options | {"moments": None}))
        self.assert_close([line["loss"] for line in log_of(out)], [line["loss"] for line in full], 0.02)
        self.refuse(["--moments", "--momentum"], "train", out=self.folder / "no", optimizer="sgd", **options)

    def test_ctrl_c_saves_and_stops(self):
        out, endless = self.folder / "run", {"steps": 10**9, "schedule": "constant", "save_every": 0}
        process = self.start(out, **endless)
        self.wait_for_step(process, out, 3)
        self.refuse(["in use"], "train", out=out, resume=True, **RUN | endless)
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(), 130)
        saved = int(read_header(out / "checkpoint.safetensors")[0]["__metadata__"]["steps"])
        self.assertEqual(saved, len(log_of(out)))
        longer = RUN | endless | {"steps": saved + 5}
        self.assert_same_run(self.train(out=out, resume=True, **longer), self.train(**longer))

    def test_a_signal_and_its_echo_still_save(self):
        out = self.folder / "run"
        process = self.start(out, steps=10**9, save_every=0, batch=600)
        self.wait_for_step(process, out, 1)
        for _ in range(3):
            process.terminate()
            time.sleep(0.001)
        self.assertEqual(process.wait(), 143)
        self.assertTrue((out / "checkpoint.safetensors").exists())

    def test_resuming_keeps_what_the_user_has_added(self):
        options = RUN | {"schedule": "constant"}
        out = self.train(steps=3, **options)
        linked = (out / "model").rename(self.folder / "elsewhere")
        (out / "model").symlink_to(linked)
        (linked / "notes").mkdir()
        (linked / "notes/README.md").write_text("mine")
        (linked / "model-00001-of-00002.safetensors").write_text("stale")
        (out / "log.jsonl").write_text("\n" + (out / "log.jsonl").read_text().replace("\n", "\r\n").rstrip())
        self.train(out=out, steps=5, resume=True, **options)
        self.assertEqual((linked / "notes/README.md").read_text(), "mine")
        self.assertEqual([file.name for file in linked.glob("*.safetensors")], ["model.safetensors"])
        (out / "log.jsonl").write_text((out / "log.jsonl").read_text().lstrip())
        self.assert_same_run(out, self.train(steps=5, **options))

    def test_a_diverged_run_stops_and_keeps_what_was_saved(self):
        options = RUN | {"schedule": "constant", "dtype": "fp32", "save_every": 10}
        out = self.train(steps=10, **options)
        saved = (out / "checkpoint.safetensors").read_bytes(), weights_of(out)
        wild = options | {"lr": 1e12, "steps": 60}
        self.refuse(["20 steps in a row", "--lr", "step 10 is kept"], "train", out=out, resume=True, **wild)
        self.assertEqual(((out / "checkpoint.safetensors").read_bytes(), weights_of(out)), saved)

    def test_a_full_disk_leaves_the_previous_checkpoint_whole(self):
        options = RUN | {"schedule": "constant", "optimizer": "sgd", "momentum": 0.5, "dtype": "fp32"}
        out = self.train(steps=2, **options)
        before = (out / "checkpoint.safetensors").read_bytes()
        result = execute(
            command("train", out=out, steps=4, resume=True, **options),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2),
        )
        self.assertEqual(result.returncode, 1)
        self.assertIn("checkpoint.safetensors", result.stderr)
        self.assertEqual((out / "checkpoint.safetensors").read_bytes(), before)
        self.assertEqual(
            sorted(path.name for path in out.iterdir()),
            ["checkpoint.safetensors", "log.jsonl", "model", "options.json"],
        )
        self.assert_same_run(self.train(out=out, steps=4, resume=True, **options), self.train(steps=4, **options))

    def test_another_runs_output_is_kept_unless_told(self):
        out = self.train(steps=2, **RUN)
        first = weights_of(out)
        self.refuse(["--resume", "--overwrite"], "train", out=out, steps=3, **RUN)
        for option, value in {"seed": 1, "dtype": "fp32", "optimizer": "sgd", "model": DECODERS / "llama"}.items():
            self.refuse([f"--{option} differs"], "train", out=out, steps=3, resume=True, **RUN | {option: value})
        self.refuse(["already at step 2"], "train", out=out, steps=1, resume=True, **RUN)
        self.refuse(["would delete"], "train", out=out, overwrite=True, **RUN | {"model": out / "model"})
        self.refuse(["absent.bin"], "train", out=out, overwrite=True, **RUN | {"data": "absent.bin"})
        (out / "checkpoint.safetensors").unlink()
        self.refuse(["no checkpoint"], "train", out=out, steps=3, resume=True, **RUN)
        self.assertEqual((weights_of(out), len(log_of(out))), (first, 2))
        self.assertEqual(len(log_of(self.train(out=out, steps=1, overwrite=True, **RUN))), 1)

    def test_changed_settings_and_a_warmup_beyond_the_end_are_reported(self):
        options = {"model": DECODERS / "llama", "data": DATA, "out": self.folder / "short", "warmup": 9}
        self.assertIn("--warmup is 9", self.succeed("train", steps=2, **options).stderr)
        notes = self.succeed("train", steps=3, resume=True, deterministic=True, **options).stderr
        self.assertIn("--deterministic was not given, and is now given", notes)
        self.assertNotIn("--device was", notes)

    def test_a_damaged_or_newer_checkpoint_is_named(self):
        out = self.train(steps=2, **RUN)
        path = out / "checkpoint.safetensors"
        header, body = read_header(path)
        write_header(path, header, body[:-10])
        self.refuse([path, "truncated"], "train", out=out, steps=3, resume=True, **RUN)
        header["__metadata__"]["laminate_checkpoint_version"] = "99"
        write_header(path, header, body)
        self.refuse([path, "version 99"], "train", out=out, steps=3, resume=True, **RUN)
        self.assertEqual(len(log_of(out)), 2)
