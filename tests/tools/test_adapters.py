"""Adapters and NF4, against peft's and bitsandbytes' results in tests/data/adapters."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

from support import DATA, DECODERS, Case, in_parallel, log_of, read_header, read_tensors, weights_of, write_tensors

ADAPTERS = DECODERS.parent / "adapters"
CASES = sorted(path.parent.name for path in ADAPTERS.glob("*/adapter_config.json"))
TENSORS = "adapter_model.safetensors"
STEPS = {"data": DATA, "steps": 3, "no_shuffle": True, "schedule": "constant", "weight_decay": 0.1, "clip": 0.5}
STEPS |= {"lr": 0.01, "betas": "0.8,0.9", "eps": 1e-4}
NEW = {"model": DECODERS / "llama3", "data": DATA, "batch": 4, "lora": 4, "lr": 0.02, "deterministic": True}


def settings_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


def opened(case):
    quantised = ADAPTERS / f"{case}.base"
    base = quantised if quantised.exists() else DECODERS / settings_of(ADAPTERS / case)["base_model_name_or_path"]
    return {"model": base, "adapter": ADAPTERS / case}


def expected(case, name):
    return read_tensors(ADAPTERS / f"{case}.expected.safetensors")[name][2]


def adapter_of(run):
    return read_tensors(run / "adapter" / TENSORS)


class AgainstPeft(Case):
    def test_loss_and_greedy_tokens(self):
        def check(case):
            score = self.score(data=DATA, batch=4, **opened(case))
            self.assert_close([score["loss"], score["tokens"]], expected(case, "eval"), 1e-5)
            tokens = self.succeed("generate", ids="5,6,7", tokens=8, temperature=0, **opened(case)).stdout
            self.assertEqual([int(token) for token in tokens.split(",")], expected(case, "greedy")[3:])

        self.assertEqual(len(in_parallel(check, zip(CASES))), 17)

    def test_three_steps_and_both_exports(self):
        def check(case, way):
            run = self.train(merge=True, **opened(case), **STEPS, **way)
            logged = [value for line in log_of(run) for value in (line["loss"], line["grad_norm"])]
            self.assert_close(logged, expected(case, "log"), 1e-4)
            ours, theirs = adapter_of(run), read_tensors(ADAPTERS / case / TENSORS)
            self.assertEqual(*({name: entry[:2] for name, entry in own.items()} for own in (ours, theirs)))
            self.assert_close([v for name in sorted(ours) for v in ours[name][2]], expected(case, "weights"), 2e-5)
            for model in ({"model": run / "model"}, opened(case) | {"adapter": run / "adapter"}):
                self.assert_close([self.score(data=DATA, **model)["loss"]], expected(case, "trained_eval"), 2e-5)
            self.assertNotIn("quantization_config", (run / "model" / "config.json").read_text())

        in_parallel(check, itertools.product(CASES, [{"batch": 4}, {"batch": 1, "accumulate": 4, "recompute": 2}]))

    def test_quantising_while_loading_gives_what_bitsandbytes_stored(self):
        for case, variant in (("nf4", "llama_biases"), ("nf4_gpt2", "gpt2")):
            own = self.score(data=DATA, **opened(case) | {"model": DECODERS / variant, "quantize": "nf4"})
            self.assertEqual(own, self.score(data=DATA, **opened(case)))
            self.assertNotEqual(own, self.score(data=DATA, **opened(case) | {"model": DECODERS / variant}))

    def test_a_vision_tower_is_dequantised_and_its_untrained_adapters_are_passed_over(self):
        tower, out = ADAPTERS / "tower", self.folder / "merged"
        both = {"model": tower / "base", "adapter": tower / "adapter"}
        self.assert_close([self.score(data=DATA, **both)["loss"]], expected("tower", "eval"), 1e-5)
        self.succeed("export", out=out, merge=True, export_dtype="fp32", device=None, dtype=None, **both)
        tensors = read_tensors(out / "model.safetensors")
        self.assertEqual(tensors.keys(), read_tensors(DECODERS / "gemma3" / "model.safetensors").keys())
        (name,) = (name for name in tensors if name.endswith("layers.0.mlp.fc1.weight"))
        self.assert_close(tensors[name][2], expected("tower", "fc1"), 1e-7)

        trained = shutil.copytree(tower / "adapter", self.folder / "trained")
        tensors = read_tensors(trained / TENSORS)
        next(entry for name, entry in tensors.items() if "fc1.lora_B" in name)[2][1] = 0.5
        write_tensors(trained / TENSORS, tensors)
        self.refuse(["has trained", "fc1.lora_B"], "eval", data=DATA, **both | {"adapter": trained})

    def test_a_folder_merges_without_a_run(self):
        for case in ("ends", "untied", "nf4_nested"):
            out = self.folder / case
            self.succeed("export", out=out, merge=True, export_dtype="fp32", device=None, dtype=None, **opened(case))
            self.assert_close([self.score(model=out, data=DATA)["loss"]], expected(case, "eval")[:1], 2e-5)


class Runs(Case):
    def export(self, run, **options):
        out = Path(tempfile.mkdtemp(dir=self.folder))
        self.succeed("export", run=run, out=out, device=None, dtype=None, **options)
        return out

    def test_new_adapters_start_at_the_base_and_write_their_settings(self):
        options = {"lora_alpha": 6, "lora_dropout": 0.25, "rslora": True, "lora_targets": "q_proj,mlp.down_proj"}
        run = self.train(steps=4, eval_data=DATA, modules_to_save="norm", **NEW, **options)
        self.assertEqual(
            log_of(run)[0]["initial_eval_loss"], self.score(model=NEW["model"], data=DATA, batch=4)["loss"]
        )
        score = self.score(model=NEW["model"], adapter=run / "adapter", data=DATA, batch=4)
        self.assertEqual(score["loss"], log_of(run)[-1]["eval_loss"])
        self.assertLess(score["loss"], log_of(run)[0]["initial_eval_loss"])
        keys = ("r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "modules_to_save")
        written = [settings_of(run / "adapter")[key] for key in keys]
        self.assertEqual(written, [4, 6, 0.25, True, ["down_proj", "q_proj"], ["model.norm"]])
        self.assertFalse((run / "model").exists())

    def test_a_saved_module_holds_the_modules_in_it(self):
        base, mixer = DECODERS / "qwen3_5_text", "model.layers.0.linear_attn"
        run = self.train(model=base, data=DATA, steps=1, lora=2, lora_targets="q_proj", modules_to_save=mixer)
        self.assertEqual(settings_of(run / "adapter")["modules_to_save"], [mixer])
        whole = {f"base_model.model.{name}" for name in read_tensors(base / "model.safetensors") if mixer in name}
        self.assertEqual({name for name in adapter_of(run) if "lora_" not in name}, whole)

    def test_a_checkpoint_holds_only_what_trains_and_resumes_to_the_same_bits(self):
        def check(more):
            options = NEW | {"schedule": "constant", "lora_dropout": 0.1, "merge": True} | more
            whole, broken = self.train(steps=4, **options), self.train(steps=2, **options)
            self.train(steps=4, out=broken, resume=True, **options)
            self.assertEqual(adapter_of(broken), adapter_of(whole))
            names = read_header(whole / "checkpoint.safetensors")[0].keys() - {"__metadata__"}
            self.assertEqual(len(names), 3 * len(adapter_of(whole)))
            self.assertEqual(read_tensors(self.export(whole) / TENSORS), adapter_of(whole))
            merged = read_tensors(self.export(whole, merge=True) / "model.safetensors")
            self.assertEqual([value for name in sorted(merged) for value in merged[name][2]], weights_of(whole))

        in_parallel(check, zip([{}, {"quantize": "nf4", "dtype": "bf16"}, {"model": DECODERS / "gpt2"}]))

    def test_a_run_over_a_folder_resumes_and_exports(self):
        for case in ("untied", "ends", "nf4_nested"):
            options = STEPS | opened(case) | {"batch": 4}
            run = self.train(**options | {"steps": 1})
            self.train(out=run, resume=True, **options)
            exported = read_tensors(self.export(run) / TENSORS)
            self.assertEqual(exported, adapter_of(run))
            values = [value for name in sorted(exported) for value in exported[name][2]]
            self.assert_close(values, expected(case, "weights"), 2e-5)

    def test_resuming_refuses_another_base_and_other_adapters(self):
        run = self.train(steps=1, **NEW)
        other = self.copy_of("llama3")
        tensors = read_tensors(other / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"][2][7] += 1
        write_tensors(other / "model.safetensors", tensors)
        again = NEW | {"out": run, "resume": True, "steps": 2}
        self.refuse(["another base"], "train", **again | {"model": other})
        self.refuse(["another base"], "export", run=run, model=other, out=self.folder / "no", device=None, dtype=None)
        for option, value in (("lora", 5), ("lora", None), ("lora_targets", "q_proj"), ("quantize", "nf4")):
            self.refuse(["--" + option.replace("_", "-"), "differs"], "train", **again | {option: value})
        self.refuse(
            ["--overwrite", "--adapter"],
            "train",
            **STEPS,
            model=other,
            adapter=run / "adapter",
            out=run,
            overwrite=True,
        )

    def test_new_tokens_train_and_travel_with_the_adapter(self):
        for variant in ("llama3", "qwen2"):
            run = self.train(steps=2, vocabulary=26, eval_data=DATA, **NEW | {"model": DECODERS / variant})
            self.assertEqual(adapter_of(run)["base_model.model.lm_head.weight"][1], [26, 12])
            for adapter in (run / "adapter", self.export(run)):
                score = self.score(model=DECODERS / variant, adapter=adapter, data=DATA, batch=4)
                self.assertEqual(score["loss"], log_of(run)[-1]["eval_loss"])

    def test_a_saved_module_takes_no_adapter_and_trains_on_from_the_folder(self):
        def trained(**options):
            return json.loads(self.succeed("plan", json=True, **options).stdout)["trained_parameters"]

        for more in ({"modules_to_save": "o_proj,mlp"}, {"lora_targets": "q_proj,embed_tokens", "vocabulary": 26}):
            run = self.train(steps=1, **NEW, **more)
            self.assertEqual(trained(model=NEW["model"], adapter=run / "adapter"), trained(**NEW, **more))
            self.assertFalse([name for name in adapter_of(run) if "base_layer" in name])

    def test_a_merged_model_keeps_up_with_a_resumed_run(self):
        run = self.train(steps=1, merge=True, **NEW)
        self.train(steps=3, out=run, resume=True, **NEW)
        adapted = self.score(model=NEW["model"], adapter=run / "adapter", data=DATA)
        self.assert_close([self.score(model=run / "model", data=DATA)["loss"]], [adapted["loss"]], 2e-5)

    def test_an_export_neither_mixes_a_model_with_an_adapter_nor_replaces_the_base(self):
        base = self.copy_of("llama3")
        run = self.train(steps=1, **NEW | {"model": base})
        again = {"run": run, "overwrite": True, "device": None, "dtype": None}
        self.refuse(["holds an adapter"], "export", out=self.export(run), merge=True, **again)
        self.refuse(["holds a model"], "export", out=self.export(run, merge=True), **again)
        self.refuse(["the run's base"], "export", out=base, merge=True, **again)
        self.refuse(["only an adapter", run / "adapter"], "eval", model=run, data=DATA)

    def test_frozen_weights_stay_and_resume(self):
        options = {"model": DECODERS / "llama", "data": DATA, "freeze": "model.layers.0.*", "lr": 0.1}
        run = self.train(steps=1, **options)
        self.train(steps=2, out=run, resume=True, **options)
        before, after = (read_tensors(folder / "model.safetensors") for folder in (options["model"], run / "model"))
        for name, entry in before.items():
            self.assertEqual(entry == after[name], name.startswith("model.layers.0."), name)
        self.refuse(["nothing*", "matches no weight"], "plan", **options | {"freeze": "nothing*"})

    def test_the_plan_of_a_7b_qlora_step_fits_an_8_gb_card(self):
        options = {"model": "7b", "lora": 16, "batch": 2, "seq": 2048, "dtype": "bf16", "json": True}
        plan = json.loads(self.succeed("plan", quantize="nf4", memory_limit="7.5GB", **options).stdout)
        self.assertEqual((plan["trained_parameters"], plan["host_bytes"]), (41_943_040, 0))
        self.assertLess(plan["parameter_bytes"], 4.6e9)


class Refusals(Case):
    def changed(self, case="all", tensors=None, **settings):
        copy = Path(tempfile.mkdtemp(dir=self.folder))
        shutil.copytree(ADAPTERS / case, copy, dirs_exist_ok=True)
        (copy / "adapter_config.json").write_text(json.dumps(settings_of(copy) | settings))
        if tensors:
            write_tensors(copy / TENSORS, tensors(read_tensors(copy / TENSORS)))
        return opened(case) | {"adapter": copy, "data": DATA}

    def test_a_setting_that_is_not_implemented_is_named(self):
        for key, value in {
            "use_dora": True,
            "bias": "all",
            "lora_bias": True,
            "init_lora_weights": "pissa",
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"q_proj": 2},
            "layer_replication": [[0, 1]],
            "target_parameters": ["experts.down_proj"],
            "peft_type": "IA3",
            "task_type": "SEQ_CLS",
            "a_later_variant": 3,
        }.items():
            self.refuse([f'"{key}"', "not supported"], "eval", **self.changed(**{key: value}))
        self.refuse(["rank", "is 0"], "eval", **self.changed(r=0))
        self.score(**self.changed(a_later_variant=None, init_lora_weights="gaussian", target_modules=["ignored"]))

    def test_tensors_that_do_not_fit_are_named(self):
        name = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
        self.refuse(
            ["only the A", "q_proj"],
            "eval",
            **self.changed(tensors=lambda own: {k: v for k, v in own.items() if k != name}),
        )
        self.refuse(["extra", "no weight"], "eval", **self.changed(tensors=lambda own: own | {"extra": own[name]}))
        self.refuse(["lora_A", "[3, 12]", "[4, 12]"], "eval", **self.changed(r=4))
        pickled = self.changed()
        (pickled["adapter"] / TENSORS).rename(pickled["adapter"] / "adapter_model.bin")
        self.refuse(["adapter_model.bin", "pickled"], "eval", **pickled)

    def test_other_quantisations_are_named(self):
        for settings, piece in (
            ({"quant_method": "gptq"}, "gptq"),
            ({"load_in_4bit": True}, "FP4"),
            ({"load_in_8bit": True}, "load_in_4bit"),
        ):
            model = self.copy_of("llama", quantization_config=settings)
            self.refuse(["quantization_config", piece], "eval", model=model, data=DATA)

    def test_options_that_would_do_nothing(self):
        plain = {"model": DECODERS / "llama", "data": DATA}
        for options, pieces in (
            ({"lora_alpha": 3}, ["--lora-alpha", "--lora"]),
            ({"rslora": True}, ["--rslora", "--lora"]),
            ({"merge": True}, ["--merge", "--lora"]),
            ({"quantize": "nf4"}, ["quantised", "--lora"]),
            ({"lora": 2, "adapter": ADAPTERS / "all"}, ["--lora", "--adapter"]),
            ({"lora": 2, "lora_targets": "q_proj,query"}, ["--lora-targets", "query", "v_proj"]),
            ({"lora": 2, "modules_to_save": "classifier"}, ["--modules-to-save", "classifier", "lm_head"]),
            ({"lora": 2, "optimizer": "muon"}, ["muon", "adapters"]),
            ({"lora": 2, "model": DECODERS / "qwen3_moe", "lora_targets": "up_proj"}, ["experts.0.up_proj", "adapter"]),
        ):
            self.refuse(pieces, "plan", **plain | options)
        self.refuse(
            ["--merge", "no adapters"],
            "export",
            run=self.train(steps=1, **plain),
            out=self.folder / "no",
            merge=True,
            device=None,
            dtype=None,
        )
