"""On an H100: three steps of adapters on two layers at real widths, from a nonzero start. Our losses, and our changes
to A and B, must be about as close to an fp32 run of peft as its own run in bf16 is.

usage: wide_adapters.py LAMINATE
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from wide_gradients import LENGTH, MODELS, ROWS, SIZES

STEPS = 3
TENSORS = "adapter_model.safetensors"

# The rank and the learning rate, which moves the weights by far more than bf16 rounds them. A step's effect also grows
# with (alpha / rank)^2, and one that is too large makes training chaotic, so that no two runs in bf16 agree.
SETTINGS = {"7b": (16, 16.0), "odd": (5, 2.0), "qwen3": (64, 16.0)}

# The command's options, and how many times peft's error ours may be. Rounding stochastically has sqrt(2) times the
# error of rounding to the nearest, and FP8 has four bits less than bf16.
WAYS = {
    "hopper": (["--clip", 0], 1.5),
    "clipped and accumulated": (["--clip", 1e9, "--accumulate", 2, "--recompute", 1], 1.5),
    "portable": (["--clip", 0, "--portable"], 1.5),
    "fp8": (["--clip", 0, "--fp8"], 16),
}


def in_peft(folder, dtype, ids, lr):
    base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=dtype).cuda()
    model = PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True, autocast_adapter_dtype=False)
    optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr), []
    for rows in ids.cuda().split(ROWS):
        optimizer.zero_grad()
        loss = model(rows, labels=rows).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), {name: value.cpu() for name, value in get_peft_model_state_dict(model).items()}


def check(program, name, folder):
    torch.manual_seed(0)
    family, sizes, settings = MODELS[name]
    rank, lr = SETTINGS[name]
    config = AutoConfig.for_model(family, num_hidden_layers=2, **dict(zip(SIZES, sizes, strict=True)), **settings)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / "model")
        lora = LoraConfig(r=rank, lora_alpha=24, target_modules="all-linear")
        get_peft_model(model, lora, autocast_adapter_dtype=False).save_pretrained(folder / "adapter")
    start = {key: torch.randn_like(value) * 0.002 for key, value in load_file(folder / "adapter" / TENSORS).items()}
    save_file(start, folder / "adapter" / TENSORS)
    ids = torch.randint(512, (STEPS * ROWS, LENGTH + 1))  # so few tokens that there is something to learn
    save_file({"input_ids": ids}, folder / "data.safetensors")

    common = [
        "train",
        "--model",
        folder / "model",
        "--adapter",
        folder / "adapter",
        "--data",
        folder / "data.safetensors",
    ]
    common += ["--optimizer", "sgd", "--lr", lr, "--schedule", "constant", "--no-shuffle"]
    runs = {}
    for way, (options, _) in WAYS.items():
        words = [
            program,
            *common,
            *options,
            "--batch",
            ROWS // (1 + ("--accumulate" in options)),
            "--out",
            folder / way,
        ]
        runs[way] = subprocess.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True)
    exact_losses, exact = in_peft(folder, torch.float32, ids, lr)
    their_losses, theirs = in_peft(folder, torch.bfloat16, ids, lr)

    def error(weights, factor):
        keys = [key for key in exact if factor in key]
        off = sum((weights[key].float() - exact[key]).square().sum() for key in keys)
        return (off / sum((exact[key] - start[key]).square().sum() for key in keys)).sqrt().item()

    passed = True
    for way, run in runs.items():
        messages = run.communicate()[1]
        assert run.returncode == 0, messages
        ours = load_file(folder / way / "adapter" / TENSORS)
        losses = torch.tensor(
            [json.loads(line)["loss"] for line in (folder / way / "log.jsonl").read_text().splitlines()]
        )
        off, their_off = ((own - exact_losses).abs().max().item() for own in (losses, their_losses))
        print(f"{name}, {way}: the losses are off by {off:.1e} (peft: {their_off:.1e})", end="")
        passed &= off <= WAYS[way][1] * max(their_off, 1e-3)
        for factor in ("lora_A", "lora_B"):
            print(f", the change of {factor} by {error(ours, factor):.2%} ({error(theirs, factor):.2%})", end="")
            passed &= error(ours, factor) <= WAYS[way][1] * error(theirs, factor)
        print()
    return passed


if __name__ == "__main__":
    verdicts = []
    for chosen in SETTINGS:
        with tempfile.TemporaryDirectory() as temporary:
            verdicts.append(check(sys.argv[1], chosen, Path(temporary)))
    sys.exit(0 if all(verdicts) else 1)
