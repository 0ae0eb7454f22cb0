"""Data parallelism under $LAMINATE_MPIRUN: several processes must train as one does on the same rows."""

import os
import random
import signal
import subprocess
import time
import unittest
from pathlib import Path

from support import DECODERS, DEVICE, Case, command, execute, log_of, read_tensors, weights_of, write_rows

MPIRUN = os.environ.get("LAMINATE_MPIRUN")
# Open MPI's spellings of "as root, on few cores, on this machine alone".
SETTINGS = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,openib",
    "OMP_NUM_THREADS": "1",
}
# The vocabulary of 23 divides among neither 2 nor 3 ranks. llama3 has tied weights.
TIED = DECODERS / "llama3"
HAS_NCCL = DEVICE == "cuda" and os.environ.get("LAMINATE_NCCL") != "0"


def launched(ranks, **options):
    words = command("train", **options)
    if options.get("collectives") != "nccl":
        return [MPIRUN, "-n", str(ranks), *words]
    # NCCL lets ranks share a GPU only if it takes them for different machines. They then talk over the loopback.
    apart = [[":", "-n", "1", "env", f"NCCL_HOSTID={rank}", "NCCL_SOCKET_IFNAME=lo", *words] for rank in range(ranks)]
    return [MPIRUN, *[word for rank in apart for word in rank][1:]]


@unittest.skipUnless(MPIRUN, "laminate was built without MPI")
class Ranks(Case):
    def setUp(self):
        super().setUp()
        draw = random.Random(1)
        ids = [[draw.randrange(23) for _ in range(9)] for _ in range(26)]
        labels = [
            [token if place >= row * 5 % 10 else -100 for place, token in enumerate(own)] for row, own in enumerate(ids)
        ]
        self.data = write_rows(self.folder / "rows.safetensors", input_ids=ids, labels=labels)
        self.options = {"model": TIED, "data": self.data, "lr": 0.01, "eps": 1e-3, "clip": 0.3, "schedule": "constant"}

    def train_on(self, ranks, out=None, says="", **options):
        out = out or self.folder / f"run{len(list(self.folder.iterdir()))}"
        result = execute(launched(ranks, out=out, **(self.options | options)), env=SETTINGS)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(result.stderr.count(" parameters in "), 1, "one rank logs")
        self.assertIn(says, result.stderr)
        return out

    def assert_same_run(self, run, expected, tolerance=2e-5):
        for key in ("step", "tokens", "loss", "grad_norm", "eval_loss"):
            self.assert_close(*([line.get(key, 0) for line in log_of(one)] for one in (run, expected)), 10 * tolerance)
        self.assert_close(weights_of(run), weights_of(expected), tolerance)

    def test_two_and_three_ranks_match_one_process(self):
        # The last of the five steps has two rows, which leaves some ranks with none.
        options = {"epochs": 1, "eval_data": self.data, "eval_every": 2}
        alone = self.train(batch=6, **self.options, **options)
        self.assertNotIn("lm_head.weight", read_tensors(alone / "model" / "model.safetensors"))
        self.assertTrue(all(line["grad_norm"] > 0.3 for line in log_of(alone)))
        self.assert_same_run(self.train_on(2, batch=3, says="over MPI", **options), alone)
        self.assert_same_run(self.train_on(3, batch=1, accumulate=2, **options), alone)
        self.assert_same_run(self.train_on(2, batch=1, accumulate=3, sum_gradients="whole", **options), alone)

    def test_gradients_may_travel_in_bf16(self):
        options = {"dtype": "bf16", "steps": 3, "batch": 1, "accumulate": 2}
        wide, narrow = (log_of(self.train_on(3, reduce=kind, **options)) for kind in ("fp32", "bf16"))
        self.assertNotEqual(wide[0]["grad_norm"], narrow[0]["grad_norm"])
        for key in ("loss", "grad_norm"):
            self.assert_close([a[key] / b[key] for a, b in zip(wide, narrow, strict=True)], [1] * 3, 0.02)

    def test_unclipped_ranks_update_during_backward(self):
        options = {"steps": 3, "clip": 0, "model": DECODERS / "qwen2", "recompute": 1}
        alone = self.train(batch=6, **(self.options | options))
        offload = {"offload": 0.6} if DEVICE == "cuda" else {}
        self.assert_same_run(self.train_on(3, batch=2, **options, **offload), alone)

    def test_a_checkpoint_resumes_on_another_number_of_ranks(self):
        out = self.train_on(2, batch=3, steps=2)
        self.train_on(3, out=out, batch=2, steps=4, resume=True)
        self.train(out=out, batch=6, steps=6, resume=True, **self.options)
        self.assert_same_run(out, self.train(batch=6, steps=6, **self.options))

    def test_8_bit_moments_are_sharded_and_resume_on_another_number_of_ranks(self):
        out = self.train_on(3, batch=2, steps=2, moments="8bit")
        self.train_on(2, out=out, batch=3, steps=5, resume=True, moments="8bit")
        # The noise is the same, but a sum in another order may still flip a code.
        self.assert_same_run(out, self.train(batch=6, steps=5, moments="8bit", **self.options), 3e-4)

    def test_fp8_gradients_are_summed_over_ranks(self):
        # The second step has two rows, which leaves a rank with none.
        options = {"model": "tiny", "dtype": "bf16", "fp8_weights": "*", "epochs": 1}
        shared = log_of(self.train_on(3, batch=4, accumulate=2, says="FP8: 16 matrices", **options))
        alone = log_of(self.train(batch=24, **self.options | options))
        for key in ("loss", "grad_norm"):
            self.assert_close([a[key] / b[key] for a, b in zip(shared, alone, strict=True)], [1] * 2, 0.02)

    def test_one_rank_takes_the_sharded_path_too(self):
        over = "over NCCL" if HAS_NCCL else "over MPI"
        for clip in (0.3, 0):
            alone = self.train(batch=6, steps=4, **(self.options | {"clip": clip}))
            self.assert_same_run(self.train_on(1, batch=6, steps=4, clip=clip, says=over), alone)

    def test_two_ranks_over_the_gpus_own_collectives(self):
        if not HAS_NCCL:
            self.refuse(["--collectives"], "train", out=self.folder / "run", collectives="nccl", **self.options)
            return
        run = self.train_on(2, batch=1, accumulate=3, steps=3, collectives="nccl", says="over NCCL")
        self.assert_same_run(run, self.train(batch=6, steps=3, **self.options))
        narrow = self.train_on(2, batch=3, steps=1, collectives="nccl", dtype="bf16", reduce="bf16")
        self.assertAlmostEqual(log_of(narrow)[0]["grad_norm"] / log_of(run)[0]["grad_norm"], 1, delta=0.05)

    def test_the_job_ends_when_a_rank_dies_or_hangs(self):
        blows = [(signal.SIGKILL, None), (signal.SIGSTOP, None)] + [(signal.SIGSTOP, "nccl")] * HAS_NCCL
        for blow, over in blows:
            out = self.folder / f"{blow.name} {over}"
            options = self.options | {"out": out, "steps": 10**9, "timeout": 15 if over else 5, "collectives": over}
            words = launched(2, **options)
            with subprocess.Popen(words, env=SETTINGS, stderr=subprocess.PIPE, text=True) as job:
                try:
                    while not ((out / "log.jsonl").exists() and (out / "log.jsonl").stat().st_size):
                        self.assertIsNone(job.poll())
                        time.sleep(0.05)
                    ours = [
                        int(process.name)
                        for process in Path("/proc").glob("[0-9]*")
                        if self.words_of(process) == command("train", **options)
                    ]
                    os.kill(max(ours), blow)
                    errors = job.communicate(timeout=120)[1]
                finally:
                    job.terminate()
            self.assertNotEqual(job.returncode, 0)
            if blow == signal.SIGSTOP:
                self.assertIn("has died or is stuck", errors)

    @staticmethod
    def words_of(process):
        try:
            return (process / "cmdline").read_text().split("\0")[:-1]
        except (OSError, ValueError):
            return []

    def test_an_error_on_one_rank_ends_them_all(self):
        (self.folder / "taken").mkdir()
        (self.folder / "taken" / "file").touch()
        result = execute(launched(2, out=self.folder / "taken", **self.options), env=SETTINGS)
        self.assertIn(result.returncode, range(1, 126))
        self.assertIn("rank 0: --out", result.stderr)
