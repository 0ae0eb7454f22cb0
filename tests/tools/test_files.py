"""Files and options as people really have them, good and bad."""

import json
import struct

from support import DATA, DECODERS, Case, log_of, read_header, read_tensors, write_header, write_rows, write_tensors

LLAMA = DECODERS / "llama"
NORM = "model.norm.weight"


class Files(Case):
    def edited(self, variant, edit):
        model = self.copy_of(variant)
        tensors = read_tensors(model / "model.safetensors")
        edit(tensors)
        write_tensors(model / "model.safetensors", tensors)
        return model

    def test_a_hub_cache_with_links_strays_and_a_tokenizer(self):
        snapshot, source = self.folder / "snapshot", self.copy_of("mistral")
        snapshot.mkdir()
        (source / "consolidated.safetensors").write_bytes(b"not even a header")
        (source / "tokenizer.json").write_text("{}")
        (source / "chat_template.jinja").write_text("{{ messages }}")
        for path in source.iterdir():
            (snapshot / path.name).symlink_to(path)
        self.assertEqual(self.score(model=snapshot, data=DATA), self.score(model=DECODERS / "mistral", data=DATA))
        export = self.train(model=snapshot, data=DATA, steps=1) / "model"
        self.assertEqual(
            sorted(path.name for path in export.iterdir() if not path.is_symlink()),
            ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"],
        )
        self.assertEqual(json.loads((export / "config.json").read_text())["torch_dtype"], "float32")

    def test_a_config_as_an_editor_saves_it(self):
        model = self.copy_of("llama", rope_theta=3e2, hidden_size=12.0, head_dim=None, rms_norm_eps=None)
        text = json.dumps(json.loads((model / "config.json").read_text()), indent=1)
        (model / "config.json").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode())
        self.assertEqual(self.score(model=model, data=DATA), self.score(model=LLAMA, data=DATA))

    def test_a_syntax_error_in_a_config_is_placed(self):
        config = self.folder / "config.json"
        config.write_text('{\n  "model_type": "llama",\n}')
        self.refuse([config, "is not valid JSON: parse error at line 3"], "eval", model=config, data=DATA)

    def test_a_bare_config_gives_fresh_weights(self):
        score = self.score(model=LLAMA / "config.json", data=DATA)
        self.assertAlmostEqual(score["loss"], 3.135, delta=0.05)  # ln 23

    def test_shards_that_are_truncated_missing_or_elsewhere(self):
        model = self.copy_of("mistral")
        shard = sorted(model.glob("model-*.safetensors"))[1]
        shard.write_bytes(shard.read_bytes()[:-1])
        self.refuse([shard.name, "truncated"], "eval", model=model, data=DATA)
        shard.unlink()
        self.refuse([shard.name, "No such file"], "eval", model=model, data=DATA)
        index = model / "model.safetensors.index.json"
        index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
        self.refuse([f"../{shard.name}", "same folder"], "eval", model=model, data=DATA)

    def test_tensors_that_are_missing_extra_or_misshapen(self):
        edits = [
            (lambda tensors: tensors.pop(NORM), [NORM]),
            (lambda tensors: tensors.update({"model.extra": tensors[NORM]}), ["model.extra"]),
            (lambda tensors: tensors.update({"a\x1b[2J\x9b" + "x" * 9999: tensors[NORM]}), [r"a\x1b[2J\x9b", "x…x"]),
            (lambda tensors: tensors.update({NORM: ("F32", [3], [1] * 3)}), [NORM, "[3]", "[12]"]),
            (lambda tensors: tensors.update({NORM: ("I32", [12], [1] * 12)}), [NORM, "I32"]),
        ]
        for edit, pieces in edits:
            self.refuse(["model.safetensors", *pieces], "eval", model=self.edited("llama", edit), data=DATA)

    def test_headers_that_lie(self):
        model = self.copy_of("llama")
        path = model / "model.safetensors"
        header, body = read_header(path)
        lies = [
            ({"data_offsets": [0, 48]}, "overlaps"),
            ({"data_offsets": [48, 0]}, "data_offsets"),
            ({"shape": [2**40, 2**40]}, "impossible shape"),
            ({"shape": [1] * 99}, "dimensions"),
            ({"dtype": "Q4"}, "Q4"),
        ]
        for lie, piece in lies:
            write_header(path, header | {NORM: header[NORM] | lie}, body)
            self.refuse([path, piece], "eval", model=model, data=DATA)
        for content, piece in [
            (struct.pack("<Q", 2**60), "limit"),
            (struct.pack("<Q", 9999) + b"[" * 9999, "nests"),
            (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        ]:
            path.write_bytes(content)
            self.refuse([path, piece], "eval", model=model, data=DATA)

    def test_config_and_file_must_agree_about_tying(self):
        for variant, tied in (("llama", True), ("llama3", False)):
            model = self.copy_of(variant, tie_word_embeddings=tied)
            self.refuse(["lm_head.weight", "tie_word_embeddings"], "eval", model=model, data=DATA)
        twice = self.edited("llama3", lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
        self.assertEqual(self.score(model=twice, data=DATA), self.score(model=DECODERS / "llama3", data=DATA))

    def test_other_spellings_of_a_familys_tensors(self):
        def respell(old, new, **more):
            def edit(tensors):
                renamed = {name.replace(old, new): tensor for name, tensor in tensors.items()}
                tensors.clear()
                tensors.update(renamed | more)

            return edit

        for variant, edit in [
            ("gpt2", respell("transformer.", "", **{"h.0.attn.bias": ("F32", [1], [1])})),
            ("gemma3", respell("language_model.model.", "model.language_model.")),
        ]:
            score = self.score(model=self.edited(variant, edit), data=DATA)
            self.assertEqual(score, self.score(model=DECODERS / variant, data=DATA))

    def test_an_export_has_the_tensors_of_its_source(self):
        def tensors(folder):
            return read_tensors(folder / "model.safetensors")

        for variant in ("gemma3", "gpt2"):
            run = self.train(model=DECODERS / variant, data=DATA, steps=1, lr=0, export_dtype="bf16")
            self.succeed("export", run=run, out=run / "again", export_dtype="bf16", device=None, dtype=None)
            self.assertEqual(tensors(run / "model"), tensors(DECODERS / variant))
            self.assertEqual(tensors(run / "again"), tensors(DECODERS / variant))

    def test_a_vision_model_needs_its_source_and_says_so_before_it_trains(self):
        model = self.copy_of("gemma3")
        run = self.train(model=model, data=DATA, steps=1)
        self.assertEqual(json.loads((run / "model/config.json").read_text())["text_config"]["dtype"], "float32")
        (model / "model.safetensors").unlink()
        self.refuse(["vision tower"], "train", model=model, data=DATA, steps=2, out=run, resume=True)
        self.assertEqual(len(log_of(run)), 1)
        self.succeed("export", run=run, out=run / "again", model=run / "model", device=None, dtype=None)

    def test_a_vision_model_without_its_weights_exports_its_text_model(self):
        run = self.train(
            model=self.copy_of("gemma3", bos_token_id=4) / "config.json", data=DATA, eval_data=DATA, steps=1
        )
        config = json.loads((run / "model/config.json").read_text())
        self.assertEqual((config["model_type"], config["bos_token_id"]), ("gemma3_text", 4))
        self.assertNotIn("mm_tokens_per_image", config)
        self.assertAlmostEqual(self.score(model=run / "model", data=DATA)["loss"], log_of(run)[-1]["eval_loss"], 5)

    def test_each_dropout_of_gpt2_applies_in_training_alone(self):
        def losses(**rates):
            first = log_of(self.train(model=self.copy_of("gpt2", **rates), data=DATA, eval_data=DATA, steps=1))[0]
            return first["initial_eval_loss"], first["loss"]

        found = [losses(), losses(attn_pdrop=0.3), losses(embd_pdrop=0.3), losses(resid_pdrop=0.3)]
        self.assertEqual([len(set(column)) for column in zip(*found, strict=True)], [1, 4])

    def test_unsupported_settings_are_named(self):
        settings = [
            ("model_type", "falcon", "falcon"),
            ("hidden_act", "gelu", "gelu"),
            ("attention_dropout", 0.1, "0.1"),
            ("partial_rotary_factor", 0.5, "0.5"),
            ("rope_scaling", {"rope_type": "dynamic", "factor": 4}, "dynamic"),
            ("rope_scaling", {"type": "longrope", "short_factor": [1], "long_factor": [1]}, "must list 3 numbers"),
            ("rope_scaling", {"type": "yarn", "factor": 4, "attention_factor": 0}, "positive"),
            ("rope_parameters", {"rope_type": "linear"}, "factor"),
            ("transformers_weights", "tuned.safetensors", "tuned"),
            ("quantization_config", {"bits": 4}, "bits"),
            ("layer_types", ["linear_attention"] * 2, "linear_attention"),
            ("hidden_size", "12", "whole number"),
            ("num_key_value_heads", 3, "divide"),
        ]
        for key, value, piece in settings:
            self.refuse(["config.json", key, piece], "eval", model=self.copy_of("llama", **{key: value}), data=DATA)
        for variant, key, value in [
            ("phi3", "resid_pdrop", 0.1),
            ("phi3", "layer_types", ["full_attention"] * 2),
            ("phi3", "partial_rotary_factor", 1.5),
            ("smollm3", "no_rope_layers", [1]),
            ("smollm3", "no_rope_layer_interval", 0),
            ("qwen3_moe", "num_experts_per_tok", 6),
            ("qwen3_moe", "mlp_only_layers", 1),
            ("granite", "logits_scaling", 0),
            ("olmo3", "rope_scaling", {"type": "linear", "factor": 2}),
            ("olmo3", "rope_parameters", {"rope_type": "linear", "factor": 2}),
            ("gemma3_text", "attn_logit_softcapping", 30),
            ("llama", "final_logit_softcapping", 30),
            ("gemma3_text", "use_bidirectional_attention", True),
            ("gemma3_text", "hidden_activation", "silu"),
            ("gemma3", "quantization_config", {"bits": 4}),
            ("gpt2", "scale_attn_by_inverse_layer_idx", True),
            ("gpt2", "scale_attn_weights", False),
            ("gpt2", "activation_function", "relu"),
            ("gpt2", "attn_pdrop", 1),
            ("gpt2", "n_head", 3),
        ]:
            self.refuse(["config.json", key], "eval", model=self.copy_of(variant, **{key: value}), data=DATA)

    def test_rotary_keys_have_the_priority_that_transformers_gives_them(self):
        rope = json.loads((DECODERS / "llama3/config.json").read_text())["rope_parameters"]
        for keys in [
            {"rope_scaling": {}},
            {"rope_scaling": rope, "rope_parameters": {"rope_type": "default"}},
            {"rope_parameters": rope | {"original_max_position_embeddings": 8}, "original_max_position_embeddings": 32},
        ]:
            score = self.score(model=self.copy_of("llama3", **keys), data=DATA)
            self.assertEqual(score, self.score(model=DECODERS / "llama3", data=DATA))
        both = self.copy_of("llama3", rope_scaling={"rope_type": "linear", "factor": 2})
        self.refuse(["rope_scaling", "hides the rope_theta of 100"], "eval", model=both, data=DATA)

    def test_an_export_has_its_tokenizers_code_and_the_end_tokens_of_its_data(self):
        model, data = self.copy_of("llama", eos_token_id=9), self.folder / "data.safetensors"
        (model / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": [null, "own.Tokenizer"]}}')
        (model / "own.py").write_text("Tokenizer = None")
        (model / "generation_config.json").write_text('{"eos_token_id": 5, "top_k": 3}')
        header, body = read_header(DATA)
        write_header(data, header | {"__metadata__": {"laminate_end_tokens": "5,9"}}, body)
        export = self.train(model=model, data=data, steps=1) / "model"
        self.assertEqual((export / "own.py").read_text(), "Tokenizer = None")
        generation = json.loads((export / "generation_config.json").read_text())
        self.assertEqual(generation, {"eos_token_id": [5, 9], "top_k": 3})
        for tokens, piece in [("5,x", "whole number"), ("23", "outside the vocabulary")]:
            write_header(data, header | {"__metadata__": {"laminate_end_tokens": tokens}}, body)
            self.refuse([data, piece], "eval", model=model, data=data)

    def test_data_that_the_model_cannot_take(self):
        path = self.folder / "d.safetensors"
        self.refuse(
            [path, "token 23", "index 4"], "eval", model=LLAMA, data=write_rows(path, input_ids=[[1, 2, 3], [4, 23, 5]])
        )
        self.refuse(
            [path, "label -1"], "eval", model=LLAMA, data=write_rows(path, input_ids=[[1, 2]], labels=[[1, -1]])
        )
        self.refuse([path, "input_ids"], "eval", model=LLAMA, data=write_rows(path, labels=[[1, 2]]))
        self.refuse(["token 23"], "generate", model=LLAMA, ids="1,23")
        self.refuse(["--lengths add up to 3"], "generate", model=LLAMA, ids="1,2", lengths="1,2")
        (self.folder / "words.txt").write_text("some words " * 9)
        self.refuse(["words.txt", "text.py"], "eval", model=LLAMA, data=self.folder / "words.txt", seq=4)
        self.refuse(["--seq", "99 tokens"], "eval", model="tiny", data=self.folder / "words.txt", seq=99)
        self.refuse(["text.py"], "generate", model=LLAMA, prompt="words")

    def test_nonsense_options_are_named(self):
        nonsense = [("lr", "nan"), ("lr", -1), ("batch", 0), ("steps", "1e3x"), ("betas", "0.9,1"), ("clip", "inf")]
        nonsense += [
            ("memory_limit", "lots"),
            ("momentum", 0.9),
            ("eval_every", 5),
            ("dtype", "fp16"),
            ("recompute", 3),
        ]
        for name, value in nonsense:
            options = {"model": LLAMA, "data": DATA, "out": self.folder / "run", name: value}
            self.refuse(["--" + name.replace("_", "-")], "train", **options)
        self.assertFalse((self.folder / "run").exists())
