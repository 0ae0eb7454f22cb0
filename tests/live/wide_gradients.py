"""On an H100: two layers at Mistral-7B's widths. Our bf16 loss and gradients must be as close to an fp32 run of
transformers as its own bf16 run is.

usage: wide_gradients.py WRITE_GRADIENTS [KEEP]      KEEP is a folder in which to leave the checkpoint.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import MistralConfig, MistralForCausalLM

VOCABULARY, LENGTH = 32768, 1024


def in_transformers(model, inputs, labels):
    """The loss of each token, and the gradients of their mean."""
    model.zero_grad()
    losses = F.cross_entropy(model(inputs).logits[0].float(), labels[0], reduction="none")
    losses.mean().backward()
    return losses.detach(), {name: weight.grad.float() for name, weight in model.named_parameters()}


def main(program, folder, scratch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = MistralConfig(vocab_size=VOCABULARY, num_hidden_layers=2, sliding_window=None, rope_theta=1e6, **sizes)
    with torch.device("cuda"):
        model = MistralForCausalLM(config)
        inputs, labels = torch.randint(VOCABULARY, (2, 1, LENGTH))
    for weight in model.parameters():  # not the rotary frequencies, which a loaded model keeps in fp32
        weight.data = weight.data.bfloat16()
    model.save_pretrained(folder, max_shard_size="500MB")
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    save_file({"inputs": inputs.int().cpu(), "labels": labels.int().cpu()}, scratch / "tokens")
    paths = ("hopper", "portable")
    runs = [subprocess.Popen([program, folder, scratch / "tokens", scratch / path, path]) for path in paths]

    their_losses, theirs = in_transformers(model, inputs, labels)
    exact_losses, exact = in_transformers(model.float(), inputs, labels)
    # One mean may come close by luck, so the loss is also allowed the spread of a mean of transformers' errors.
    errors = their_losses - exact_losses
    allowed = max(errors.mean().abs().item(), 3 * errors.std().item() / LENGTH**0.5)
    print(f"fp32 loss {exact_losses.mean():.5f}; transformers' bf16 is off by {errors.mean().abs():.1e}")
    for path, run in zip(paths, runs, strict=True):
        assert run.wait() == 0
        ours = load_file(scratch / path, device="cuda")
        off = (ours["loss"] - exact_losses.mean()).abs().item()
        ratios = {name: ((ours[name] - g).norm() / (theirs[name] - g).norm()).item() for name, g in exact.items()}
        print(f"{path}: the loss is off by {off:.1e} (allowed: {allowed:.1e}); ", end="")
        print(f"the gradients' errors are {min(ratios.values()):.2f} to {max(ratios.values()):.2f} of transformers'")
        assert off <= allowed
        assert max(ratios.values()) <= 1, ratios


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(sys.argv[2] if len(sys.argv) > 2 else temporary) / "model", Path(temporary))
