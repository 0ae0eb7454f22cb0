"""`laminate plan`, which needs neither the device nor the memory that it plans for."""

import json

from support import DEVICE, Case


class Plan(Case):
    needs_device = False

    def plan(self, **options):
        return json.loads(self.succeed("plan", json=True, **options).stdout)

    def test_presets_have_the_sizes_of_the_published_models(self):
        for model, parameters in {"135m": 134_515_008, "1b": 1_235_814_400, "7b": 7_248_023_552}.items():
            plan = self.plan(model=model, dtype="bf16", batch=1, seq=64)
            self.assertEqual((plan["device"], plan["parameters"]), (DEVICE, parameters))
            self.assertAlmostEqual(plan["parameter_bytes"] / parameters, 2, delta=0.01)
            self.assertAlmostEqual(plan["optimizer_bytes"] / parameters, 4, delta=0.01)

    def test_recomputing_lowers_the_working_set(self):
        plain, recomputed = (self.plan(model="135m", clip=0, recompute=count)["working_bytes"] for count in (0, 30))
        self.assertLess(recomputed, plain / 2)

    def test_either_spelling_of_a_configs_dtype_sets_the_default(self):
        for key in ("torch_dtype", "dtype"):
            for stored, on_gpu in (("float32", "fp32"), ("bfloat16", "bf16")):
                model = self.copy_of("llama", **{"torch_dtype": None, "dtype": None, key: stored})
                self.assertEqual(self.plan(model=model, dtype=None)["dtype"], on_gpu if DEVICE == "cuda" else "fp32")
