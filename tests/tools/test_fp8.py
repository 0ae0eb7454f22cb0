"""--fp8 on a decoder, whose GEMMs have the gate, the rotation and the residual as their epilogues."""

import json

from support import DEVICE, Case, log_of, random_tokens, weights_of, write_rows

SIZES = {"hidden_size": 144, "intermediate_size": 272, "num_hidden_layers": 2, "num_attention_heads": 3}


class Fp8(Case):
    def setUp(self):
        super().setUp()
        config = self.folder / "config.json"
        config.write_text(json.dumps({"model_type": "qwen2", "vocab_size": 23, "num_key_value_heads": 1} | SIZES))
        tokens = random_tokens(8 * 41)
        ids = [tokens[row * 41 : (row + 1) * 41] for row in range(8)]
        positions = [[place % 17 for place in range(41)]] * 8
        self.data = write_rows(self.folder / "rows.safetensors", input_ids=ids, position_ids=positions)
        self.bf16 = {"model": config, "data": self.data, "batch": 4, "dtype": "bf16", "schedule": "constant"}
        self.bf16 |= {"lr": 1e-3, "steps": 6, "deterministic": True}
        self.fp8 = self.bf16 | {"fp8_weights": "*"}

    def test_it_trains_nearly_as_bf16_does_and_as_the_cpu_emulates(self):
        exact, emulated = (log_of(self.train(**options | {"device": "cpu"})) for options in (self.bf16, self.fp8))
        self.assertNotEqual(exact[0]["loss"], emulated[0]["loss"])
        runs = [log_of(self.train(**self.fp8, portable=portable)) for portable in (None, True) if DEVICE == "cuda"]
        for run, tolerance in [(exact, 0.05), *((run, 0.02) for run in runs)]:
            for key in ("loss", "grad_norm"):
                self.assert_close([a[key] / b[key] for a, b in zip(run, emulated, strict=True)], [1] * 6, tolerance)

    def test_recomputing_and_resuming_change_no_bit(self):
        options = self.fp8 | {"accumulate": 2, "batch": 2, "moments": "8bit"}
        out = self.train(**options | {"steps": 3, "recompute": 2})
        self.train(out=out, resume=True, **options)
        self.assertEqual(weights_of(out), weights_of(self.train(**options)))
        self.assertIn("--fp8 was", self.succeed("train", out=out, resume=True, **self.bf16 | {"steps": 7}).stderr)

    def test_it_says_what_stays_in_bf16_and_why(self):
        said = self.succeed("train", out=self.folder / "run", fp8=True, **self.bf16).stderr
        self.assertIn("FP8: 0 matrices", said)
        self.assertIn("too narrow", said)
        plan = json.loads(self.succeed("plan", model="7b", batch=1, seq=4096, dtype="bf16", fp8=True, json=True).stdout)
        self.assertEqual((plan["fp8_matrices"], plan["not_fp8"]), (128, {"it is the head": 1}))
        self.refuse(["--fp8", "bf16"], "plan", model="7b", fp8=True)
        self.refuse(["*norm*", "no matrix"], "plan", model="7b", dtype="bf16", fp8_weights="*norm*")
        self.refuse(["nothing"], "plan", model="7b", dtype="bf16", fp8_weights="nothing")
