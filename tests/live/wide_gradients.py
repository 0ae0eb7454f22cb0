"""On an H100: two layers at widths that reach the tuned kernels. By every route, our bf16 loss and gradients must be as
close to an fp32 run of transformers as its own bf16 run is, and no tile of 128 x 128 may be much further off.

usage: wide_gradients.py WRITE_GRADIENTS [MODEL...]
"""

import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

ROWS, LENGTH = 4, 1024
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
MODELS = {
    "7b": ("mistral", (32768, 4096, 14336, 32, 8, 128), {"sliding_window": None}),
    "odd": ("mistral", (20011, 1999, 2731, 12, 4, 96), {"sliding_window": 700}),
    "wide_heads": ("qwen2", (16392, 1544, 4104, 4, 2, 256), {"tie_word_embeddings": True}),
}


def in_transformers(model, inputs, labels):
    """The loss of each token, and the gradients of their mean."""
    model.zero_grad()
    losses = F.cross_entropy(model(inputs).logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    losses.mean().backward()
    return losses.detach(), {name: weight.grad.float() for name, weight in model.named_parameters()}


def tile_norms(matrix):
    return F.avg_pool2d(matrix.double().square()[None], 128, ceil_mode=True).sqrt()


def check(program, name, scratch):
    torch.manual_seed(0)
    family, sizes, settings = MODELS[name]
    config = AutoConfig.for_model(family, num_hidden_layers=2, **dict(zip(SIZES, sizes, strict=True)), **settings)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config)
        inputs, labels = torch.randint(config.vocab_size, (2, ROWS, LENGTH))
    for weight in model.parameters():  # not the rotary frequencies, which a loaded model keeps in fp32
        weight.data = weight.data.bfloat16()
    model.save_pretrained(scratch / "model", max_shard_size="500MB")
    save_file({"inputs": inputs.int().cpu(), "labels": labels.int().cpu()}, scratch / "tokens")
    runs = {
        way: subprocess.Popen([program, scratch / "model", scratch / "tokens", scratch / "-".join(way), *way])
        for way in product(("hopper", "portable"), ("plain", "fused", "narrow"))
    }

    their_losses, theirs = in_transformers(model, inputs, labels)
    exact_losses, exact = in_transformers(model.float(), inputs, labels)
    exact_norm = torch.stack([gradient.norm() for gradient in exact.values()]).norm()
    their_errors = {key: theirs[key] - gradient for key, gradient in exact.items()}
    # One mean may come close by luck, so the loss is also allowed the spread of a mean of transformers' errors.
    errors = their_losses - exact_losses
    allowed = max(errors.mean().abs().item(), 3 * errors.std().item() / len(errors) ** 0.5)
    passed = True
    for way, run in runs.items():
        assert run.wait() == 0
        ours = load_file(scratch / "-".join(way), device="cuda")
        off = (ours["loss"] - exact_losses.mean()).abs().item()
        norm_off = (ours.get("norm", exact_norm) / exact_norm - 1).abs().item()
        whole, tiles = [], []
        for key, gradient in exact.items():
            whole.append(((ours[key] - gradient).norm() / their_errors[key].norm()).item())
            if gradient.dim() == 2:
                tiles.append((tile_norms(ours[key] - gradient) / (tile_norms(their_errors[key]) + 1e-30)).max().item())
        print(f"{name}, {', '.join(way)}: the loss is off by {off:.1e} (allowed: {allowed:.1e}), ", end="")
        print(f"the norm by {norm_off:.1e}; the gradients' errors are {min(whole):.2f} to {max(whole):.2f} ", end="")
        print(f"of transformers', and the worst tile's {max(tiles):.2f}")
        passed &= off <= allowed and norm_off < 1e-3 and max(whole) <= 1 and max(tiles) <= 1.5
    return passed


if __name__ == "__main__":
    verdicts = []
    for chosen in sys.argv[2:] or MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            verdicts.append(check(sys.argv[1], chosen, Path(temporary)))
    sys.exit(0 if all(verdicts) else 1)
