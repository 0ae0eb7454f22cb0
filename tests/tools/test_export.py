"""An export's type and vocabulary. Python's `struct` is the reference for rounding."""

import json
import math
import random
import statistics
import struct

from support import DATA, DECODERS, Case, read_tensors, weights_of, write_rows, write_tensors

LLAMA = DECODERS / "llama"
MATRIX, EMBEDDING = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"


def tensors_of(folder):
    return {name: entry for file in folder.glob("model*.safetensors") for name, entry in read_tensors(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def half(value):
    return struct.unpack("e", struct.pack("e", value))[0]


def bfloat_bits(value):
    """Of the nearest number with 8 significant bits."""
    fraction, exponent = math.frexp(value)
    return struct.unpack(
        "<HH", struct.pack("<f", math.copysign(math.ldexp(round(fraction * 256), exponent - 8), value))
    )[1]


class Exports(Case):
    def export(self, run, **options):
        self.succeed("export", run=run, out=self.folder / "export", overwrite=True, device=None, dtype=None, **options)
        return self.folder / "export"

    def with_values(self, values, **config):
        model = self.copy_of("llama", **config)
        tensors = read_tensors(model / "model.safetensors")
        tensors[MATRIX][2][: len(values)] = values
        write_tensors(model / "model.safetensors", tensors)
        return model

    def test_weights_are_rounded_to_the_nearest_of_the_type(self):
        draw = random.Random(1)
        ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25, 2**-14 - 2**-25, 65519]
        values = ties + [draw.uniform(-1, 1) * 2 ** draw.randrange(-28, 4) for _ in range(148)]
        model = self.with_values(values, dtype="float16", torch_dtype="float16")
        run = self.train(model=model, data=DATA, steps=1, lr=0, export_dtype="source")
        source = tensors_of(model)
        halves = {name: ("F16", shape, list(map(half, own))) for name, (_, shape, own) in source.items()}
        self.assertEqual(tensors_of(run / "model"), halves)
        self.assertEqual(config_of(run / "model")["dtype"], "float16")
        self.assertEqual(tensors_of(self.export(run, export_dtype="source")), halves)
        self.assertEqual(tensors_of(self.export(run)), source)
        narrow = self.export(run, export_dtype="bf16")
        self.assertEqual(tensors_of(narrow)[MATRIX][::2], ("BF16", list(map(bfloat_bits, source[MATRIX][2]))))
        self.assertEqual(config_of(narrow)["torch_dtype"], "bfloat16")

    def test_a_type_that_cannot_be_written_is_refused_and_the_run_is_kept(self):
        options = {"data": DATA, "steps": 1, "lr": 0, "out": self.folder / "run"}
        self.refuse(["the model's type is not known"], "train", model="tiny", export_dtype="source", **options)
        model = self.with_values([65520])
        self.refuse([MATRIX, "float16 cannot hold", "is saved"], "train", model=model, export_dtype="fp16", **options)
        self.assertEqual(tensors_of(self.export(self.folder / "run")), tensors_of(model))

    def test_new_tokens_start_at_the_mean_of_the_old_ones(self):
        tied = set()
        for variant in ("llama3", "mistral", "qwen2"):
            model = self.copy_of(variant, pad_token_id=-2)
            run = self.train(model=model, data=DATA, steps=1, lr=0, vocabulary=26)
            old, new = tensors_of(model), tensors_of(run / "model")
            tied.add("lm_head.weight" not in new)
            for name in new.keys() & {EMBEDDING, "lm_head.weight"}:
                dtype, (rows, cols), values = old[name]
                if dtype == "BF16":
                    values = [struct.unpack("<f", struct.pack("<HH", 0, bits))[0] for bits in values]
                means = [statistics.fmean(values[col::cols]) for col in range(cols)]
                self.assertEqual((rows, new[name][1]), (23, [26, cols]))
                self.assert_close(new[name][2], values + means * 3, 1e-7)
            types = {"dtype": None, "torch_dtype": None}
            wanted = config_of(model) | {"vocab_size": 26, "pad_token_id": 21}
            self.assertEqual(config_of(run / "model") | types, wanted | types)
            self.assertEqual(tensors_of(self.export(run, model=model)), new)
        self.assertEqual(tied, {False, True})

    def test_a_preset_grows_too(self):
        data = write_rows(self.folder / "new.safetensors", input_ids=[[3, 299, 257, 5]])
        run = self.train(model="tiny", data=data, steps=1, vocabulary=300)
        self.succeed("export", run=run, out=self.folder / "again", device=None, dtype=None)
        for model in (run / "model", self.folder / "again"):
            self.assertEqual((config_of(model)["vocab_size"], tensors_of(model)[EMBEDDING][1]), (300, [300, 128]))

    def test_new_tokens_are_learnt_and_resume_exactly(self):
        data = write_rows(self.folder / "new.safetensors", input_ids=[[3, 24, 23, 24, 23, 5]])
        options = {"model": LLAMA, "data": data, "lr": 0.03, "schedule": "constant", "deterministic": True}
        self.refuse(["outside the vocabulary"], "train", out=self.folder / "run", **options)
        whole = self.train(steps=40, vocabulary=25, **options)
        said = self.succeed("generate", model=whole / "model", ids=3, tokens=3, temperature=0).stdout
        self.assertEqual(said, "24,23,24\n")
        part = self.train(steps=15, vocabulary=25, **options)
        self.train(out=part, steps=40, vocabulary=25, resume=True, **options)
        self.assertEqual(weights_of(part), weights_of(whole))
