"""On an H100: two layers at widths that reach the tuned kernels. By every route, our bf16 loss and gradients must be as
close to an fp32 run of transformers as its own bf16 run is, and no tile of 128 x 128 may be much further off.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

ROWS, LENGTH = 4, 1024
WAYS = list(product(("hopper", "portable"), ("plain", "fused", "narrow")))
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 1 / 64, "residual_multiplier": 0.22, "logits_scaling": 8}
MIXTURE = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "7b": ("mistral", (32768, 4096, 14336, 32, 8, 128), {"sliding_window": None}),
    "odd": ("mistral", (20011, 1999, 2731, 12, 4, 96), {"sliding_window": 700}),
    "wide_heads": ("qwen2", (16392, 1544, 4104, 4, 2, 256), {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", (16384, 2048, 6144, 16, 8, 128), {}),
    "gemma3": ("gemma3_text", (16384, 1152, 6912, 4, 1, 256), {"sliding_window": 512, "sliding_window_pattern": 2}),
    "olmo2": ("olmo2", (16384, 2048, 8192, 16, 16, 128), {}),
    "granite": ("granite", (16384, 2048, 8192, 32, 8, 64), GRANITE),
    "gpt2": ("gpt2", (16384, 768, 3072, 12, 12, 64), dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)),
    "qwen3_moe": ("qwen3_moe", (16384, 2048, 6144, 32, 4, 128), MIXTURE),
    "qwen3_5": ("qwen3_5_text", (16384, 2048, 6144, 8, 2, 256), {"full_attention_interval": 2}),
}


def in_transformers(model, inputs, labels):
    """The loss of each token, and the gradients of their mean, under the names that files have."""
    model.zero_grad()
    losses = F.cross_entropy(model(inputs).logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    losses.mean().backward()
    return losses.detach(), revert_weight_conversion(
        model, {name: weight.grad.float() for name, weight in model.named_parameters()}
    )


class Errors:
    """The squared errors of each weight's gradient, and of each tile of a matrix, added up over batches."""

    def __init__(self):
        self.whole, self.tiles = defaultdict(float), defaultdict(float)

    def add(self, gradients, exact):
        for key, gradient in exact.items():
            squares = (gradients[key].view_as(gradient) - gradient).double().square()
            self.whole[key] += squares.sum()
            if gradient.dim() == 2:
                self.tiles[key] += F.avg_pool2d(squares[None], 128, ceil_mode=True)


def ratios(ours, theirs):
    """Each weight's largest ratio of errors with its name, from the least to the largest."""
    return sorted(((ours[key] / (theirs[key] + 1e-60)).max().sqrt().item(), key) for key in ours)


def settle_routing(model):
    """Has each token's embedding choose its experts by a wide margin. Near a tie, rounding alone sends a token to
    another expert, and those few tokens would outweigh every other error. Each expert gets a direction that only the
    embedding writes. It is a random one, or the errors of a few large columns would outweigh the others likewise."""
    table = model.model.embed_tokens.weight.data
    directions = torch.linalg.qr(torch.randn_like(table[: model.config.num_experts]).T).Q.T
    others = torch.eye(table.shape[1], device=table.device) - directions.T @ directions
    popularity = torch.arange(1.0, 1 + len(directions), device=table.device).expand(len(table), -1)
    chosen = torch.multinomial(popularity, model.config.num_experts_per_tok)
    signal = torch.zeros_like(popularity).scatter(1, chosen, 0.2 + 0.1 * torch.rand_like(popularity))
    table.copy_(table @ others + signal @ directions)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.copy_(directions)
        for weight in (layer.self_attn.o_proj.weight, layer.mlp.experts.down_proj):
            weight.data = others @ weight.data


def run_batch(program, model, tokens, scratch, errors):
    """Adds to the `errors` of each way and of transformers. Returns whether all losses and norms are close enough."""
    inputs, labels = tokens
    save_file({"inputs": inputs.int().cpu(), "labels": labels.int().cpu()}, scratch / "tokens")
    runs = {
        way: subprocess.Popen([program, scratch / "model", scratch / "tokens", scratch / "-".join(way), *way])
        for way in WAYS
    }
    model.zero_grad()
    for weight in model.parameters():  # not the rotary frequencies, which a loaded model keeps in fp32
        weight.data = weight.data.bfloat16()
    their_losses, theirs = in_transformers(model, inputs, labels)
    exact_losses, exact = in_transformers(model.float(), inputs, labels)
    exact_norm = torch.stack([gradient.norm() for gradient in exact.values()]).norm()
    errors["transformers"].add(theirs, exact)
    # One mean may come close by luck, so the loss is also allowed the spread of a mean of transformers' errors.
    misses = their_losses - exact_losses
    allowed = max(misses.mean().abs().item(), 3 * misses.std().item() / len(misses) ** 0.5)
    passed = True
    for way, run in runs.items():
        assert run.wait() == 0
        ours = load_file(scratch / "-".join(way), device="cuda")
        errors[way].add(ours, exact)
        off = (ours["loss"] - exact_losses.mean()).abs().item()
        norm_off = (ours.get("norm", exact_norm) / exact_norm - 1).abs().item()
        print(f"  {', '.join(way)}: the loss is off by {off:.1e} (allowed: {allowed:.1e}), the norm by {norm_off:.1e}")
        passed &= off <= allowed and norm_off < 1e-3
    return passed


def check(program, name, batches, scratch):
    print(name)
    torch.manual_seed(0)
    family, sizes, settings = MODELS[name]
    config = AutoConfig.for_model(family, num_hidden_layers=2, **dict(zip(SIZES, sizes, strict=True)), **settings)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config)
        tokens = torch.randint(config.vocab_size, (batches, 2, ROWS, LENGTH))
    if "num_experts" in settings:
        settle_routing(model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.save_pretrained(scratch / "model", max_shard_size="500MB")
    errors = defaultdict(Errors)
    verdicts = [run_batch(program, model, batch, scratch, errors) for batch in tokens]
    for way in WAYS:
        whole = ratios(errors[way].whole, errors["transformers"].whole)
        tile, where = ratios(errors[way].tiles, errors["transformers"].tiles)[-1]
        print(f"  {', '.join(way)}: the gradients' errors are {whole[0][0]:.2f} to {whole[-1][0]:.3f} ", end="")
        print(f"of transformers' ({whole[-1][1]}), and the worst tile's {tile:.2f} ({where})")
        verdicts.append(whole[-1][0] <= 1 and tile <= 1.5)
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("write_gradients", help="that program")
    parser.add_argument("models", nargs="*", default=MODELS, help=f"of {', '.join(MODELS)}")
    parser.add_argument("--batches", type=int, default=1, help="how many to add the errors up over")
    args = parser.parse_args()
    verdicts = []
    for name in args.models:
        with tempfile.TemporaryDirectory() as temporary:
            verdicts.append(check(args.write_gradients, name, args.batches, Path(temporary)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
