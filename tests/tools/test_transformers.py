"""Against transformers' results on the checkpoints in tests/data/decoders."""

import itertools

from support import DATA, DECODERS, Case, in_parallel, log_of, read_tensors, weights_of

VARIANTS = sorted(path.name for path in DECODERS.iterdir() if path.is_dir())
POOLED = "qwen3_moe_balance"  # its loss depends on which rows share a micro-batch
OPTIMIZERS = {"sgd": {"lr": 0.1, "momentum": 0.9}, "adamw": {"lr": 0.01, "betas": "0.8,0.9", "eps": 1e-4}}


def expected(variant, name):
    return read_tensors(DECODERS / f"{variant}.expected.safetensors")[name][2]


class AgainstTransformers(Case):
    def test_loss_over_all_rows_with_a_short_last_batch(self):
        def check(variant):
            score = self.score(model=DECODERS / variant, data=DATA, batch=14 if variant == POOLED else 4)
            self.assert_close([score["loss"], score["tokens"]], expected(variant, "eval"), 1e-5)

        self.assertEqual(len(in_parallel(check, zip(VARIANTS))), 22)

    def test_weights_after_three_steps(self):
        def check(variant, optimizer, clip, accumulate):
            settings = {"optimizer": optimizer, "clip": clip, "batch": 4 // accumulate, "accumulate": accumulate}
            if variant == POOLED:
                settings |= {"batch": 4, "accumulate": 1, "recompute": min(accumulate - 1, 1)}
            run = self.train(
                model=DECODERS / variant,
                data=DATA,
                steps=3,
                no_shuffle=True,
                schedule="constant",
                weight_decay=0.1,
                **settings | OPTIMIZERS[optimizer],
            )
            log = expected(variant, f"{optimizer}/{clip}/log")
            self.assert_close([line["loss"] for line in log_of(run)], log[0::3], 1e-4)
            self.assertEqual([line["tokens"] for line in log_of(run)], log[1::3])
            self.assert_close([line.get("grad_norm", 0) for line in log_of(run)], log[2::3] if clip else [0] * 3, 1e-4)
            self.assert_close(weights_of(run), expected(variant, f"{optimizer}/{clip}/weights"), 2e-5)

        in_parallel(check, itertools.product(VARIANTS, OPTIMIZERS, (0, 0.5), (1, 4)))

    def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(self):
        options = {"model": DECODERS / "llama", "data": DATA, "steps": 3, "no_shuffle": True, "schedule": "constant"}
        options |= {"optimizer": "muon", "weight_decay": 0.1, "clip": 0.5, "batch": 2, "accumulate": 2}
        for name, variant in (("muon", "llama"), ("muon_gated", "qwen3_5_text")):
            run = self.train(**options | OPTIMIZERS["adamw"] | {"model": DECODERS / variant})
            self.assert_close(weights_of(run), expected(name, "muon/0.5/weights"), 5e-5)
        self.refuse(["--moments 8bit", "muon"], "train", out=self.folder / "no", moments="8bit", **options)

    def test_greedy_generation_and_its_end(self):
        def check(variant):
            added = [str(int(token)) for token in expected(variant, "greedy")[3:]]
            options = {"model": DECODERS / variant, "ids": "5,6,7", "tokens": 8, "temperature": 0}
            self.assertEqual(self.succeed("generate", **options).stdout, ",".join(added) + "\n")
            options["model"] = self.copy_of(variant, eos_token_id=[int(added[2])])
            self.assertEqual(
                self.succeed("generate", **options).stdout.split()[0].split(","), added[: added.index(added[2]) + 1]
            )

        in_parallel(check, zip(VARIANTS))

    def test_several_prompts_and_the_narrowest_sampling_are_greedy_too(self):
        def check(variant, narrow):
            text = [str(int(token)) for token in expected(variant, "greedy")]
            options = {"ids": ",".join(text[:6] + text[:3] + text[:5]), "lengths": "6,3,5", "tokens": 5} | narrow
            lines = self.succeed("generate", model=DECODERS / variant, **options).stdout.splitlines()
            self.assertEqual(lines, [",".join(text[given : given + 5]) for given in (6, 3, 5)])

        in_parallel(check, itertools.product(VARIANTS, [{"top_k": 1}, {"top_p": 1e-6, "no_cache": True}]))

    def test_a_run_samples_whenever_it_scores_and_trains_as_without(self):
        options = {"model": DECODERS / "qwen3", "data": DATA, "eval_data": DATA, "eval_every": 2, "steps": 3, "lr": 0.1}
        asked = {"ids": "5,6,7,1", "lengths": "3,1", "tokens": 8, "temperature": 0}
        run = self.train(**options, **{f"sample_{name}": value for name, value in asked.items()})
        log = log_of(run)
        self.assertEqual(log[0]["initial_samples"][0], expected("qwen3", "greedy")[3:])
        self.assertEqual(["samples" in line for line in log], [False, True, True])
        last = self.succeed("generate", model=run / "model", **asked).stdout.split()
        self.assertEqual([",".join(map(str, tokens)) for tokens in log[-1]["samples"]], last)
        self.assertIn("sample-ids", (run / "options.json").read_text())
        self.assertEqual(weights_of(run), weights_of(self.train(**options)))
        self.refuse(["--sample-tokens", "--sample-ids"], "train", out=self.folder / "no", sample_tokens=3, **options)
        self.refuse(["--sample-ids", "--eval-data"], "plan", model=DECODERS / "qwen3", sample_ids=3)

    def test_an_export_scores_as_the_run_did(self):
        def check(variant, dtype):
            run = self.train(
                model=DECODERS / variant, data=DATA, steps=2, batch=3, eval_data=DATA, lr=0.01, dtype=dtype
            )
            score = self.score(model=run / "model", data=DATA, batch=3, dtype=dtype)
            self.assertEqual(score["loss"], log_of(run)[-1]["eval_loss"])
            self.assertLess(score["loss"], expected(variant, "eval")[0])
            stored = {entry[0] for entry in read_tensors(run / "model" / "model.safetensors").values()}
            self.assertEqual(stored, {"F32" if dtype == "fp32" else "BF16"})

        variants = (
            "llama3",
            "mistral",
            "qwen2_layer_types",
            "phi3",
            "smollm3",
            "qwen3",
            "qwen3_moe",
            "granite",
            "gemma3",
            "gpt2",
            "qwen3_5",
        )
        in_parallel(check, itertools.product(variants, ("fp32", "bf16")))
