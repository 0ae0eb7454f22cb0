"""Runs the small CPU cases of the programs in $LAMINATE_BENCHMARKS, and compare.py. No test depends on a time."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PROGRAMS = Path(os.environ["LAMINATE_BENCHMARKS"])
MISTRAL = HERE.parent / "tests" / "data" / "decoders" / "mistral"
TINY = ("--model", "tiny", "--device", "cpu", "--seq", "16")
WORK = ["forward", "frozen", "ckpt", "adamw", "clip"]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)


class Test(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def cases(self, program: str, *arguments: object) -> dict[str, Any]:
        """The results, by the last segment of their names."""
        done = run(PROGRAMS / program, "--benchmark_format=json", *arguments)
        self.assertEqual(done.returncode, 0, done.stderr)
        return {
            case["name"].split("/iterations")[0].split("/")[-1]: case for case in json.loads(done.stdout)["benchmarks"]
        }

    def checked_cases(self, program: str, *arguments: object) -> dict[str, Any]:
        cases = self.cases(program, *arguments)
        self.assertEqual([case["error_message"] for case in cases.values() if "error_message" in case], [])
        return cases

    def assert_refused(self, done: subprocess.CompletedProcess[str], cause: str) -> None:
        self.assertIn(done.returncode, range(1, 126))
        self.assertIn(cause, done.stderr)


class Decoder(Test):
    def test_every_step_has_the_same_loss_and_its_own_memory(self) -> None:
        cases = self.checked_cases("decoder", "--benchmark_filter=cpu/tiny/2x48")
        self.assertEqual(list(cases), WORK)
        self.assertEqual(len({case["first_loss"] for case in cases.values()}), 1)
        self.assertAlmostEqual(cases["forward"]["first_loss"], math.log(256), delta=0.15)
        peaks = [cases[work]["peak_bytes"] for work in ("forward", "ckpt", "frozen", "adamw", "clip")]
        self.assertEqual(peaks, sorted(set(peaks)))

    def test_adapters_take_less_memory_over_a_base_in_four_bits(self) -> None:
        cases = self.checked_cases("decoder", "--benchmark_filter=cpu/tiny/.*lora")
        self.assertLess(cases["qlora"]["peak_bytes"], cases["lora"]["peak_bytes"] - 2e6)

    def test_counters_follow_from_the_shape(self) -> None:
        cases = self.checked_cases("decoder", *TINY, "--batch", 3, "--peak-tflops", 2)
        linear = 2 * (4 * (4 * 128 * 128 + 3 * 128 * 384) + 256 * 128)
        attention = 4 * 4 * 128 * (16 + 1) / 2
        for work, flops in ("forward", linear + attention), ("adamw", 3 * (linear + attention)):
            case = cases[work]
            self.assertAlmostEqual(case["tokens_per_s"] * case["real_time"] / 1e3, 3 * 16, places=4)
            self.assertAlmostEqual(case["tflops"] * 1e12 / case["tokens_per_s"], flops, delta=1)
            self.assertAlmostEqual(case["matmul_peak_share"] / case["tflops"], 1 / 2)

    def test_a_folder_brings_its_weights(self) -> None:
        loaded = self.checked_cases("decoder", "--model", MISTRAL, "--device", "cpu", "--seq", 40)
        fresh = self.checked_cases("decoder", "--model", MISTRAL / "config.json", "--device", "cpu", "--seq", 40)
        self.assertTrue(loaded["clip"]["name"].startswith("decoder/cpu/mistral/1x40/clip/"))
        self.assertNotAlmostEqual(loaded["clip"]["first_loss"], fresh["clip"]["first_loss"], places=3)

    def test_a_case_that_does_not_fit_says_how_much_it_needs(self) -> None:
        peaks = {work: int(case["peak_bytes"]) for work, case in self.checked_cases("decoder", *TINY).items()}
        cases = self.cases("decoder", *TINY, "--memory-limit", peaks["frozen"])
        self.assertNotIn("error_message", cases["frozen"])
        sizes = re.findall(r"\((\d+) bytes\)", cases["adamw"]["error_message"])
        self.assertEqual(list(map(int, sizes)), [peaks["adamw"], peaks["frozen"]])

    def test_the_deadline_skips_what_is_left(self) -> None:
        cases = self.cases("decoder", *TINY, "--deadline", 0)
        self.assertEqual([work for work, case in cases.items() if "deadline" in case["error_message"]], WORK)

    def test_bad_options_are_named(self) -> None:
        self.assert_refused(run(PROGRAMS / "decoder", "--model", self.folder / "absent"), "absent is neither")
        self.assert_refused(run(PROGRAMS / "decoder", "--batch", 0), "--batch")
        self.assert_refused(run(PROGRAMS / "decoder", "--sequence=4"), "--sequence")


class Comparison(Test):
    def merge(self, work: str) -> dict[str, Any]:
        self.checked_cases("decoder", *TINY, "--json", self.folder / "c.json", f"--benchmark_filter=/{work}/")
        return dict(json.loads((self.folder / "c.json").read_text()))

    def test_separate_runs_are_merged(self) -> None:
        first = self.merge("frozen")
        self.merge("forward")
        merged = self.merge("ckpt")
        subject = [merged[key] for key in ("device", "model", "batch", "seq", "dtype")]
        self.assertEqual(subject, ["cpu", "tiny", 1, 16, "fp32"])
        results = merged["results"]["cpu"]
        for mode in "no_ckpt", "activation_ckpt":
            self.assertEqual(set(results[mode]), {"fwd_ms", "fwd_bwd_ms", "peak_gib"})
        self.assertEqual(results["no_ckpt"]["fwd_bwd_ms"], first["results"]["cpu"]["no_ckpt"]["fwd_bwd_ms"])
        self.assertLess(results["activation_ckpt"]["peak_gib"], results["no_ckpt"]["peak_gib"])
        self.assertEqual(merged["comparison"], {})

    def test_back_ends_from_earlier_runs_are_compared(self) -> None:
        earlier = self.merge("forward")
        earlier["results"]["own"] = {"no_ckpt": {"fwd_bwd_ms": 40}, "full_step": {"step_ms": 150}}
        earlier["results"]["cudnn"] = {"no_ckpt": {"fwd_bwd_ms": 50}, "full_step": {"step_ms": 160}}
        (self.folder / "c.json").write_text(json.dumps(earlier))
        full_step = {"delta_ms": 10, "ratio": 160 / 150, "pct": 6.25}
        expected = {"delta_ms": 10, "ratio": 1.25, "upper_bound_pct": 20, "full_step": full_step}
        self.assertEqual(self.merge("forward")["comparison"], expected)

    def test_another_shape_is_refused(self) -> None:
        before = self.merge("forward")
        self.assert_refused(run(PROGRAMS / "decoder", *TINY, "--batch", 2, "--json", self.folder / "c.json"), "batch 1")
        self.assertEqual(json.loads((self.folder / "c.json").read_text()), before)


class Attention(Test):
    def test_every_part_passes_its_check(self) -> None:
        cases = self.checked_cases("attention", "--benchmark_filter=/cpu/")
        self.assertEqual(list(cases), ["forward", "backward", "both"])
        qkv, out, log_sums = (4 * 512 * width for width in (15 * 64, 9 * 64, 9))
        self.assertEqual(cases["both"]["peak_bytes"], 2 * (qkv + out) + log_sums)


class LinearStack(Test):
    def test_the_fused_step_passes_its_check_in_less_memory(self) -> None:
        cases = self.checked_cases("linear_stack", "--benchmark_filter=cpu/fp32")
        self.assertLess(cases["fused"]["peak_bytes"], cases["default"]["peak_bytes"])


class Generate(Test):
    def test_the_case_passes_its_check(self) -> None:
        self.assertEqual(list(self.checked_cases("generate", "--benchmark_filter=cpu/tiny")), ["token"])


class Capture(Test):
    def test_every_case_passes_its_check(self) -> None:
        cases = self.checked_cases("capture", "--benchmark_filter=/cpu/")
        self.assertEqual(list(cases), ["4x8x16", "32x128x64", "predict", "real_time"])
        self.assertEqual(cases["4x8x16"]["launches"], cases["32x128x64"]["launches"])


class Mixers(Test):
    def test_every_part_of_both_passes_its_check(self) -> None:
        for mixer in ("rglru", "samu"):
            cases = self.checked_cases("mixers", f"--benchmark_filter=cpu/{mixer}")
            self.assertEqual(list(cases), ["forward", "backward", "both"])
            self.assertLess(cases["forward"]["peak_bytes"], cases["both"]["peak_bytes"])

    def test_the_paired_report_alternates_and_names_the_schedule(self) -> None:
        output = self.folder / "report.json"
        shapes = ("--case", "2x40x64", "--case", "1x33x32:serial")
        done = run(PROGRAMS / "mixers", *shapes, "--device", "cpu", "--repetitions", 3, "--output", output)
        self.assertEqual(done.returncode, 0, done.stderr)
        report = json.loads(output.read_text())
        self.assertEqual(report["schema_version"], 1)
        rows = report["rows"]
        self.assertEqual([row["architecture"] for row in rows], ["rglru", "samu"] * 2)
        orders = [[entry["order_index"] for entry in row["rounds"]] for row in rows]
        self.assertEqual(orders, [[0, 1], [1, 0], [1, 0], [0, 1]])
        self.assertEqual([row["parameters"] for row in rows[:2]], [64 * 64 // 8 + 3 * 64, 3 * 64 + 4])
        self.assertEqual({row["schedule"]["backward"] for row in rows}, {"serial"})
        for row in rows:
            timing = row["forward_backward"]
            self.assertEqual(len(timing["samples_ms"]), 6)
            self.assertAlmostEqual(timing["median_ms"], statistics.median(timing["samples_ms"]))
            self.assertAlmostEqual(timing["std_ms"], statistics.pstdev(timing["samples_ms"]))
            self.assertGreater(row["peak_allocated_delta_bytes"], 0)

    def test_gradients_of_exactly_zero_pass_the_check(self) -> None:
        done = run(PROGRAMS / "mixers", "--case", "4x1x64", "--device", "cpu")
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_a_bad_case_is_named_before_any_is_run(self) -> None:
        output = self.folder / "report.json"
        for case, cause in (("2x40", "2x40"), ("1x8x24", "16"), ("1x8x32:fast", "fast"), ("1x8x32:look-back", "CPU")):
            done = run(PROGRAMS / "mixers", "--case", "1x8x32", "--case", case, "--device", "cpu", "--output", output)
            self.assert_refused(done, cause)
            self.assertFalse(output.exists())
        self.assert_refused(run(PROGRAMS / "mixers", "--output", output, "--benchmark_filter=cpu"), "paired")


class PagedExperts(Test):
    def test_the_json_line_has_the_published_counts(self) -> None:
        done = run(PROGRAMS / "paged_experts", "--device", "cpu", "--seconds", 0, "xs")
        self.assertEqual(done.returncode, 0, done.stderr)
        line = json.loads(done.stdout)
        counts = {"scale": "xs", "chunk": 256, "context": 512, "params_total_M": 14.66, "trunk_M": 2.07, "vram_M": 6.3}
        self.assertEqual(list(line), [*counts, "char_per_s", "peak_GB", "loss"])
        self.assertEqual({key: line[key] for key in counts}, counts)
        self.assert_refused(run(PROGRAMS / "paged_experts", "--seconds", 1, "xl"), "xl")


class Table(Test):
    CASE = "decoder/cuda/7b/1x1024/adamw"

    def compare(self, pattern: str) -> subprocess.CompletedProcess[str]:
        name = f"{self.CASE}/iterations:10/manual_time"
        ours = {"name": name, "run_type": "iteration", "real_time": 0.08, "time_unit": "s", "peak_bytes": 4e10}
        skipped = {"name": name.replace("adamw", "clip"), "error_occurred": True, "error_message": "no room"}
        (self.folder / "ours").write_text(json.dumps({"benchmarks": [ours, skipped]}))
        baselines = [
            {"case": self.CASE, "variant": "hooks", "ms": 130, "peak_bytes": 5e10},
            {"case": self.CASE, "variant": "tuned", "ms": 120, "peak_bytes": 6e10},
            {"case": self.CASE, "variant": "transformers", "error": "failed"},
        ]
        (self.folder / "theirs").write_text("\n".join(map(json.dumps, baselines)))
        files = "--ours", self.folder / "ours", "--baselines", self.folder / "theirs"
        return run(sys.executable, HERE / "compare.py", "--filter", pattern, *files)

    def test_a_row_meets_its_fastest_baseline(self) -> None:
        done = self.compare(f"{self.CASE}$")
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(
            done.stdout.splitlines()[2:], [f"| `{self.CASE}` | 80.0 | 40.00 | 120.0 | 60.00 | 1.50 | tuned |"]
        )

    def test_a_missing_result_is_shown_and_fails(self) -> None:
        done = self.compare("clip")
        self.assertEqual(done.returncode, 1)
        self.assertIn("| no room |  | no result |", done.stdout)

    def test_a_filter_must_match(self) -> None:
        self.assert_refused(self.compare("13b"), "13b matches none")


if __name__ == "__main__":
    unittest.main()
