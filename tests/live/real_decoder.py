"""A real checkpoint against transformers, in fp32: its greedy tokens, and its loss before and after a short fine-tune,
of all weights and of adapters.

usage: real_decoder.py LAMINATE TEXT [cpu|cuda [MODEL]]

TEXT has at least 100 kB of prose. MODEL is a name on the hub, by default SmolLM2-135M-Instruct.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEXT_TOOL = Path(__file__).parents[2] / "tools" / "python" / "text.py"
LENGTH, STEPS, GENERATED = 256, 16, 64
TRAINED, HELD_OUT = slice(-100_000, -10_000), slice(-5_000, None)


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout


def tokenized(model, text, path):
    path.write_text(text)
    run(sys.executable, TEXT_TOOL, "tokenize", "--model", model, "--out", path.with_suffix(".safetensors"), path)
    return path.with_suffix(".safetensors")


def transformers_loss(model, text, data, adapter):
    # AutoTokenizer would rebuild SmolLM2's tokenizer as GPT-2's, without the split of digits in its tokenizer.json.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    ids = torch.tensor([*tokenizer(text).input_ids, AutoConfig.from_pretrained(model).eos_token_id])
    assert ids.tolist() == load_file(data)["input_ids"].tolist(), "the tokens differ"
    rows = ids.unfold(0, LENGTH + 1, LENGTH)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return (PeftModel.from_pretrained(reference, adapter) if adapter else reference)(rows, labels=rows).loss.item()


def compare_greedy(program, model, ids, device):
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    theirs = reference.generate(ids[None], max_new_tokens=GENERATED, do_sample=False)[0, len(ids) :].tolist()
    options = ["--temperature", 0, "--tokens", GENERATED, "--dtype", "fp32", "--device", device]
    ours = run(program, "generate", "--model", model, "--ids", ",".join(map(str, ids.tolist())), *options)
    assert list(map(int, ours.split(","))) == theirs, "the greedy tokens differ"
    print(f"{len(theirs)} greedy tokens are the same")


def main(folder, program, text_file, device="cpu", name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"])
    text = Path(text_file).read_text()
    trained = tokenized(model, text[TRAINED], folder / "trained.txt")
    held_out = tokenized(model, text[HELD_OUT], folder / "held_out.txt")
    options = ["--model", model, "--seq", LENGTH, "--batch", 1, "--dtype", "fp32", "--device", device]

    def compare(when, ours, weights, adapter=None):
        theirs = transformers_loss(weights, text[HELD_OUT], held_out, adapter)
        print(f"held-out loss {when}: Laminate {ours:.6f}, transformers {theirs:.6f}, gap {abs(ours - theirs):.1e}")
        assert abs(ours - theirs) < 1e-3

    compare_greedy(program, model, load_file(held_out)["input_ids"][:40].long(), device)
    before = json.loads(run(program, "eval", *options, "--data", held_out))["loss"]
    compare("as published", before, model)
    out = folder / "run"
    run(program, "train", *options, "--data", trained, "--eval-data", held_out, "--steps", STEPS, "--out", out)
    after = json.loads((out / "log.jsonl").read_text().splitlines()[-1])["eval_loss"]
    compare(f"after {STEPS} steps", after, out / "model")
    assert after < before
    out = folder / "lora"
    options += ["--lora", 16, "--merge", "--steps", STEPS, "--out", out]
    run(program, "train", *options, "--data", trained, "--eval-data", held_out)
    after = json.loads((out / "log.jsonl").read_text().splitlines()[-1])["eval_loss"]
    compare("with an adapter, in peft", after, model, out / "adapter")
    compare("with it merged", after, out / "model")
    assert after < before


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4, 5):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
