"""`laminate plan`, which needs neither the device nor the memory that it plans for."""

import json
import re
import resource

from support import DEVICE, Case, command, execute


class Plan(Case):
    needs_device = False

    def plan(self, **options):
        return json.loads(self.succeed("plan", json=True, **options).stdout)

    def test_a_wide_delta_net_takes_adapters_in_a_small_batch(self):
        folder = self.copy_of("qwen3_5_text", hidden_size=4096, linear_key_head_dim=128, linear_value_head_dim=128)
        plan = self.plan(model=folder / "config.json", dtype="bf16", lora=16, batch=1, seq=32)
        self.assertGreater(plan["trained_parameters"], 0)

    def test_names_narrow_sums_lagged_updates_and_slow_paths(self):
        large = {"model": "7b", "dtype": "bf16", "batch": 4, "seq": 1024, "memory_limit": "80GB"}
        if DEVICE == "cpu":
            self.assertEqual(self.plan(model="135m", dtype="bf16", accumulate=4)["narrow_sums"], 30 + 1)
            self.refuse(["--sum-dtype", "--dtype bf16"], "plan", model="tiny", sum_dtype="bf16")
            return
        usual = self.plan(**large)
        self.assertEqual((usual["narrow_sums"], usual["slow_paths"]), (4 * 32 + 1, []))
        self.assertGreater(usual["lagged_updates"], 120)
        self.assertEqual(self.plan(sum_dtype="fp32", **large)["narrow_sums"], 0)
        self.assertIn("TF32 is off", self.plan(model="tiny", dtype="fp32")["slow_paths"][0])

    def test_presets_have_the_sizes_of_the_published_models(self):
        for model, parameters in {"135m": 134_515_008, "1b": 1_235_814_400, "7b": 7_248_023_552}.items():
            plan = self.plan(model=model, dtype="bf16", batch=1, seq=64, offload=0)
            self.assertEqual((plan["device"], plan["parameters"]), (DEVICE, parameters))
            self.assertAlmostEqual(plan["parameter_bytes"] / parameters, 2, delta=0.01)
            self.assertAlmostEqual(plan["optimizer_bytes"] / parameters, 4, delta=0.01)

    def test_recomputing_lowers_the_working_set(self):
        plain, recomputed = (self.plan(model="135m", clip=0, recompute=count)["working_bytes"] for count in (0, 30))
        self.assertLess(recomputed, plain / 2)

    def test_a_limit_takes_only_as_much_recomputation_as_it_needs(self):
        options = {"model": "135m", "clip": 0, "batch": 2, "seq": 256, "offload": 0}
        peak = self.plan(recompute=11, **options)["peak_bytes"]
        chosen = [self.plan(memory_limit=limit, **options)["recomputed_blocks"] for limit in (peak, peak - 1)]
        self.assertEqual(chosen, [11, 12])

    def test_ranks_share_the_moments_out(self):
        one, eight = (self.plan(model="135m", ranks=ranks)["optimizer_bytes"] for ranks in (1, 8))
        self.assertAlmostEqual(eight / one, 1 / 8, delta=0.001)

    def test_ranks_accumulate_in_their_shards_and_send_buckets(self):
        options = {"model": "1b", "dtype": "bf16", "ranks": 8, "batch": 1, "seq": 64, "offload": 0, "recompute": 0}
        once, sharded = self.plan(**options), self.plan(accumulate=40, **options)
        self.assertLess(sharded["working_bytes"], 1.3 * once["working_bytes"])
        self.assertGreater(
            self.plan(accumulate=40, sum_gradients="whole", **options)["working_bytes"], 3 * once["parameters"]
        )
        self.assertLess(once["collectives"], sum(once["gradients"].values()))
        self.assertEqual(once["nccl_bytes"], 2**30 if DEVICE == "cuda" else 0)

    def test_advice_never_asks_for_more_than_the_machine_has(self):
        def limited():
            resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))

        said = execute(command("plan", model="7b", device="cpu"), preexec_fn=limited).stderr
        self.assertIn("ulimit -v", said)
        self.assertNotIn("--memory-limit", said)

    def test_what_does_not_fit_is_told_what_would(self):
        options = {"model": "135m", "batch": 64, "seq": 1024, "memory_limit": "3GiB"}
        result = execute(command("plan", **options))
        self.assertEqual(result.returncode, 1)
        advice = re.search(r"--batch (\d+) --accumulate 1 --seq (\d+), or with --memory-limit (\w+)", result.stderr)
        self.assertTrue(self.plan(**options | {"batch": advice[1], "seq": advice[2]})["fits"])
        if DEVICE == "cuda":
            self.assertTrue(self.plan(**options | {"memory_limit": advice[3]})["fits"])

    def test_a_7b_step_fits_in_22_gib_on_a_gpu(self):
        options = {"model": "7b", "dtype": "bf16", "batch": 4, "seq": 2048, "memory_limit": "22GiB"}
        if DEVICE == "cpu":
            self.assertIn("no smaller batch fits", execute(command("plan", **options)).stderr)
            return
        for clip, passes in ((0, 1), (1, 2)):
            for portable in (None, True):
                plan = self.plan(clip=clip, portable=portable, **options)
                self.assertLessEqual(plan["peak_bytes"], 21 * 2**30)
                self.assertEqual(plan["backward_passes"], passes)
                self.assertAlmostEqual(
                    (plan["host_bytes"] + plan["optimizer_bytes"]) / plan["parameters"], 4, delta=0.01
                )

    def test_either_spelling_of_a_configs_dtype_sets_the_default(self):
        for key in ("torch_dtype", "dtype"):
            for stored, on_gpu in (("float32", "fp32"), ("bfloat16", "bf16")):
                model = self.copy_of("llama", **{"torch_dtype": None, "dtype": None, key: stored})
                self.assertEqual(self.plan(model=model, dtype=None)["dtype"], on_gpu if DEVICE == "cuda" else "fp32")
