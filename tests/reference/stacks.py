"""Writes tests/data/stacks.safetensors: what PyTorch makes of the small nets in reference_test.cpp.

usage: stacks.py OUTPUT      It needs a GPU, to measure PyTorch's own error with TF32 and bf16.
"""

import sys

import torch
from safetensors.torch import save_file
from torch import nn

ADAMW = {"lr": 0.01, "betas": (0.1, 0.1), "eps": 1e-8, "weight_decay": 0.01}
SEEDS = 6


def linear_stack(width):
    return nn.Sequential(nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False), nn.Linear(width, 1))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mlp():
    block = Residual(nn.LayerNorm(10), nn.Linear(10, 21), nn.GELU(), nn.Linear(21, 10))
    return nn.Sequential(nn.Linear(5, 10), nn.ReLU(), block, nn.RMSNorm(10, 1e-5), nn.SiLU(), nn.Linear(10, 3))


def named(prefix, model):
    return {f"{prefix}/{name}": weight.detach().float().cpu().clone() for name, weight in model.named_parameters()}


def train_on_mean(start, inputs, dtype, device="cpu"):
    model = linear_stack(inputs.shape[-1]).to(device, dtype)
    model.load_state_dict(start.state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for x in inputs:
        optimizer.zero_grad()
        model(x.to(device, dtype)).mean().backward()
        optimizer.step()
    return model


def stack_case(name, start, inputs):
    end = train_on_mean(start, inputs, torch.float64)
    return named(f"{name}/start", start) | named(f"{name}/end", end) | {f"{name}/inputs": inputs.flatten(0, 1)}


def low_precision_cases(width, rows):
    """Starts and inputs that bf16 holds exactly, and PyTorch's RMS error from float64 over all the seeds."""
    tensors, errors = {}, {"tf32": [], "bf16": []}
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        start, inputs = linear_stack(width).bfloat16().float(), torch.randn(10, rows, width).bfloat16().float()
        case = stack_case(f"width{width}/seed{seed}", start, inputs)
        tensors |= {name: t if "/end/" in name else t.bfloat16() for name, t in case.items()}
        exact = nn.utils.parameters_to_vector(train_on_mean(start, inputs, torch.float64).parameters())
        for name, dtype in (("tf32", torch.float32), ("bf16", torch.bfloat16)):
            own = nn.utils.parameters_to_vector(train_on_mean(start, inputs, dtype, "cuda").parameters())
            errors[name].append(own.cpu().double() - exact)
    for name, parts in errors.items():
        tensors[f"width{width}/{name}_error"] = torch.cat(parts).square().mean().sqrt().float().view(1).detach()
        print(width, name, tensors[f"width{width}/{name}_error"].item())
    return tensors


def mlp_case(name, clip):
    """SGD with momentum and decay, a second group for vectors, and a frozen first layer."""
    torch.manual_seed(7)
    model, inputs, targets = mlp(), torch.randn(6, 9, 5), torch.randn(6, 9, 3)
    tensors = named(f"{name}/start", model)
    tensors |= {f"{name}/inputs": inputs.flatten(0, 1), f"{name}/targets": targets.flatten(0, 1)}
    model.double()[0].requires_grad_(False)
    learning = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in learning if p.dim() == 2], "lr": 0.1, "momentum": 0.9, "weight_decay": 0.05},
        {"params": [p for p in learning if p.dim() == 1], "lr": 0.02},
    ]
    optimizer, losses, norms = torch.optim.SGD(groups), [], []
    for x, target in zip(inputs.double(), targets.double(), strict=True):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), target))
        losses[-1].backward()
        norms.append(nn.utils.clip_grad_norm_(learning, clip))
        optimizer.step()
    tensors |= {f"{name}/losses": torch.stack(losses).detach().float(), f"{name}/norms": torch.stack(norms).float()}
    return tensors | named(f"{name}/end", model)


def main(output):
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(100)
    tensors = stack_case("ones", linear_stack(8), torch.ones(1, 4, 8))
    tensors |= stack_case("random", linear_stack(8), torch.randn(10, 4, 8))
    tensors |= low_precision_cases(8, 32) | low_precision_cases(32, 32)
    tensors |= mlp_case("mlp", float("inf")) | mlp_case("clipped_mlp", 0.25)
    save_file(tensors, output, {"torch": torch.__version__, "gpu": torch.cuda.get_device_name()})


if __name__ == "__main__":
    main(sys.argv[1])
