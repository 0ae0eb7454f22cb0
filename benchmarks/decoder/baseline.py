"""PyTorch baselines for the decoder benchmark: all bf16 on a GPU (weights, gradients, moments), and fp32 on the CPU.

A case is named as ours is, such as decoder/cuda/7b/1x1024/adamw. The variants:
  transformers  its Llama with SDPA, and fused AdamW: what most people run
  eager         a plain model with fused projections, and fused AdamW
  tuned         the same with torch.compile on each block and on the loss, and on a GPU cuDNN's attention
  hooks         tuned, with each weight updated as soon as its gradient exists (adamw and offload only)
  flashoptim    hooks, with the 8-bit moments of the package flashoptim (adamw8 only)
  torchao       hooks, with the blocks' GEMMs in that package's float8, scaled by tensor (fp8 only)
  liger         transformers with Liger's kernels; for adapters with peft too, and for qlora with bitsandbytes
  compiled      transformers with torch.compile on each block, and Liger's fused head and loss; likewise
Only transformers, liger and compiled take the models of common/models.json, and qlora.
No variant fits the offload case's limit, so its baseline has none: it checkpoints every block, and keeps its moments.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from benchmarks.common.models import PRESETS, PUBLISHED, Shape, hub_config
from benchmarks.common.timing import main, report, update_during_backward

ADAPTING = ("lora", "lora_dropout", "qlora")
TRAINING = ("adamw", "adamw8", "fp8", "clip", "muon", "offload", *ADAPTING)
IN_TRANSFORMERS = ("transformers", "liger", "compiled")
MODELS = "|".join([*PRESETS, *PUBLISHED])
CASES = rf"decoder/(cuda|cpu)/({MODELS})/[1-9]\d*x[1-9]\d*/(forward|frozen|ckpt|{'|'.join(TRAINING)})"
LR, RANK = 1e-5, 16


class Decoder(NamedTuple):
    model: nn.Module
    embed: nn.Embedding
    loss: Callable[[Tensor, Tensor], Tensor]  # of embeddings and labels


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.split, self.head = (shape.heads, shape.kv_heads, shape.kv_heads), shape.width // shape.heads
        self.norm1, self.norm2 = nn.RMSNorm(shape.width, 1e-5), nn.RMSNorm(shape.width, 1e-5)
        self.qkv = nn.Linear(shape.width, sum(self.split) * self.head, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.gate_up = nn.Linear(shape.width, 2 * shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (-1, self.head)).split(self.split, 2)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        fed: Tensor = self.down(F.silu(gate) * up)
        return x + fed


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float().flatten(0, 1), labels.flatten())


def plain_decoder(shape: Shape, length: int, *, recompute: bool, compiled: bool) -> Decoder:
    embed, norm = nn.Embedding(shape.vocabulary, shape.width), nn.RMSNorm(shape.width, 1e-5)
    blocks = [Block(shape) for _ in range(shape.layers)]
    head = embed if shape.tied else nn.Linear(shape.width, shape.vocabulary, bias=False)
    model = nn.ModuleList([embed, norm, *blocks, head])
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
    half = shape.width // shape.heads // 2
    angle = torch.outer(torch.arange(length).float(), 1e6 ** (-torch.arange(half).float() / half))[:, None]
    cos, sin = angle.cos().to(embed.weight.dtype), angle.sin().to(embed.weight.dtype)
    score: Callable[[Tensor, Tensor, Tensor], Tensor] = head_loss
    if compiled:
        for block in blocks:
            block.compile(dynamic=False)
        score = torch.compile(head_loss, dynamic=False)

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        for block in blocks:
            x = checkpoint(block, x, cos, sin, use_reentrant=False) if recompute else block(x, cos, sin)
        return score(norm(x), head.weight, labels)

    return Decoder(model, embed, loss)


class Adapted(nn.Module):  # type: ignore[misc, unused-ignore]
    """A frozen projection, with an adapter for each of the projections that are fused in it."""

    def __init__(self, base: nn.Linear, widths: list[int]) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(RANK * len(widths), base.in_features) * 0.02)
        self.ups = nn.ParameterList(torch.zeros(width, RANK) for width in widths)

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(x, self.down).split(RANK, -1)
        y: Tensor = self.base(x)
        return y + torch.cat([F.linear(h, up) for h, up in zip(narrow, self.ups, strict=True)], -1)


def adapt_plain(model: Any, shape: Shape) -> None:  # noqa: ANN401
    for block in model[2:-1]:
        block.qkv = Adapted(block.qkv, [heads * block.head for heads in block.split])
        block.gate_up = Adapted(block.gate_up, [shape.hidden] * 2)
        block.out, block.down = Adapted(block.out, [shape.width]), Adapted(block.down, [shape.width])


def quantise(model: nn.Module) -> None:
    """Replaces the blocks' projections with bitsandbytes' NF4."""
    import bitsandbytes

    for name, linear in list(model.named_modules()):
        if name.endswith("_proj"):
            sizes = linear.in_features, linear.out_features
            layer = bitsandbytes.nn.Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
            layer.weight = bitsandbytes.nn.Params4bit(linear.weight.data, quant_type="nf4", module=layer).to("cuda")
            model.set_submodule(name, layer)
    vars(model)["is_loaded_in_4bit"] = True


def transformers_decoder(name: str, length: int, work: str, variant: str) -> Decoder:
    import transformers  # the other variants do not need it

    config = hub_config(name, length)
    config.use_cache = False
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    blocks, embed = model.model.layers, model.model.embed_tokens
    if variant != "transformers":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        gate = "geglu" if "gemma" in config.model_type else "swiglu"
        left_out = ["rope", "rms_norm", gate] if variant == "compiled" else []
        _apply_liger_kernel_to_instance(model, **dict.fromkeys(left_out, False))
    if work == "qlora":
        quantise(model)
    if work in ("ckpt", "offload", "qlora"):
        model.gradient_checkpointing_enable()
    if work in ADAPTING:
        import peft

        settings = peft.LoraConfig(r=RANK, target_modules="all-linear", lora_dropout=0.05 * (work == "lora_dropout"))
        model = peft.get_peft_model(model, settings, autocast_adapter_dtype=False)
    for block in blocks if variant == "compiled" else ():
        block.compile(dynamic=False)
    return Decoder(model, embed, lambda x, labels: model(inputs_embeds=x, labels=labels).loss)


def optimizers_for(model: nn.Module, vocabulary: int, *, muon: bool) -> list[torch.optim.Optimizer]:
    """Fused AdamW, and with `muon` that for the blocks' matrices. It takes a fused projection as one matrix."""

    def in_muon(parameter: Tensor) -> bool:
        return muon and parameter.dim() == 2 and len(parameter) != vocabulary

    adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad and not in_muon(p)], lr=LR, fused=True)
    return [adamw, torch.optim.Muon([p for p in model.parameters() if in_muon(p)], lr=LR)] if muon else [adamw]


def measure(case: str, variant: str) -> None:
    _, device, preset, size, work = case.split("/")
    if variant == "hooks" and work not in ("adamw", "offload"):
        raise SystemExit(f"{case}: the variant hooks applies only to adamw and offload")
    for own_work, package in (("adamw8", "flashoptim"), ("fp8", "torchao")):
        if (variant == package) != (work == own_work):
            raise SystemExit(f"{case}: {own_work} and the variant {package} apply only to each other")
    if variant not in IN_TRANSFORMERS and (preset in PUBLISHED or work in ADAPTING[1:]):
        raise SystemExit(f"{case} has only the variants {', '.join(IN_TRANSFORMERS)}")
    torch._dynamo.config.recompile_limit = 64
    torch.set_default_device(device)
    torch.set_default_dtype(torch.bfloat16 if device == "cuda" else torch.float32)
    batch, length = map(int, size.split("x"))
    trains = work in TRAINING
    hooked = variant in ("hooks", "flashoptim", "torchao")
    compiled = hooked or variant == "tuned"
    if variant in IN_TRANSFORMERS:
        model, embed, loss = transformers_decoder(preset, length, work, variant)
    else:
        recompute = work in ("ckpt", "offload")
        model, embed, loss = plain_decoder(PRESETS[preset], length, recompute=recompute, compiled=compiled)
    if not (work in ADAPTING and variant in IN_TRANSFORMERS):
        model.requires_grad_(trains and work != "lora")
        if work == "lora":
            adapt_plain(model, PRESETS[preset])
    vocabulary = len(embed.weight)
    tokens, labels = torch.randint(vocabulary, (2, batch, length))
    if variant == "compiled":
        torch.set_default_device(None)  # torch.compile would have to trace its hook
    optimizers = optimizers_for(model, vocabulary, muon=work == "muon") if trains and not hooked else []
    if variant == "torchao":
        from torchao.float8 import convert_to_float8_training

        for block in model[2:-1]:
            convert_to_float8_training(block)
    if variant in ("hooks", "torchao"):
        update_during_backward(model.parameters(), LR)
    elif variant == "flashoptim":
        import flashoptim

        rule = flashoptim.FlashAdamW(model.parameters(), lr=LR, master_weight_bits=None, check_numerics=False)
        flashoptim.enable_gradient_release(model, rule)

    def step() -> None:
        if work == "forward":
            with torch.no_grad():
                loss(embed(tokens), labels)
            return
        torch.autograd.backward(loss(embed(tokens).requires_grad_(), labels))
        if work == "clip":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if compiled and device == "cuda" else nullcontext():
        report(step, device=device, runs=7, case=case, variant=variant)


if __name__ == "__main__":
    main(__doc__, CASES, (*IN_TRANSFORMERS, "eager", "tuned", "hooks", "flashoptim", "torchao"), measure)
