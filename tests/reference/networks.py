"""Writes tests/data/networks.safetensors: PyTorch's results for networks_test.cpp and optimizers_test.cpp.

usage: networks.py OUTPUT
"""

import sys
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

STEPS = 3


def state(prefix, model):
    """Each weight as a vector or a matrix."""
    tensors = {name: t for name, t in model.state_dict().items() if t.is_floating_point()}
    return {f"{prefix}/{name}": (t.flatten(1) if t.dim() > 2 else t).clone() for name, t in tensors.items()}


def randomised(model):
    """No weight stays at its default, and float holds all exactly."""
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model.double()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Parallel(nn.Sequential):
    def forward(self, x):
        return [branch(x) for branch in self]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Attention(nn.Module):
    """Bidirectional, with two heads. `sees` is [sequences, queries, keys]."""

    def __init__(self, width, sees=None):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mask = None if sees is None else sees[:, None]

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (2, -1)).transpose(1, 2) for part in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(F.scaled_dot_product_attention(q, k, v, self.mask).transpose(1, 2).flatten(2))


class Learned(nn.Module):
    def __init__(self, shape, use):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.zeros(shape)), use

    def forward(self, x):
        return self.use(x, self.weight)


def trained(name, model, losses_of):
    """Steps of SGD on the first of the losses, with clipping."""
    tensors, losses = state(f"{name}/start", model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(torch.stack(losses_of()))
        losses[-1][0].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return tensors | state(f"{name}/end", model) | {f"{name}/losses": torch.stack(losses)}


def images():
    mean, deviation = torch.tensor([120, 110, 100.0])[:, None, None], torch.tensor([60, 70, 80.0])[:, None, None]
    tokens = nn.Sequential(
        nn.Conv2d(9, 4, (2, 1), (2, 1)),
        Learned(4, lambda x, w: torch.cat([w.expand(len(x), 1, 4), x.flatten(2).mT], 1)),
        Attention(4),
        Function(lambda x: x[:, 0]),
    )
    model = nn.Sequential(
        Function(lambda x: (x.view(-1, 15, 12, 3).permute(0, 3, 1, 2) - mean) / deviation),
        nn.Conv2d(3, 6, 3, 2, 1, bias=False),
        nn.BatchNorm2d(6, momentum=0.3),
        nn.LeakyReLU(0.2),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(6, 9, (1, 2), padding=(0, 1), groups=3),
        nn.GroupNorm(3, 9),
        nn.Tanh(),
        Parallel(nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.Flatten(), nn.Linear(36, 4)), tokens),
        Function(sum),
    )
    pixels, labels = torch.randint(256, (6, 15 * 12 * 3)).double(), torch.tensor([0, 3, -100, 1, 2, 3])
    model, loss = (
        randomised(model),
        nn.CrossEntropyLoss(torch.tensor([0.1, 2, 0.5, 0.01]).double(), label_smoothing=0.2),
    )
    tensors = trained("images", model, lambda: [loss(model(pixels), labels)])
    return tensors | {"images/pixels": pixels, "images/labels": labels, "images/logits": model.eval()(pixels)}


def encoder():
    lengths, tokens = torch.tensor([7, 3, 1, 5]), torch.randint(11, (4, 7))
    real = torch.arange(7) < lengths[:, None]

    def head(pool, *rest):
        return nn.Sequential(Function(pool), *rest)

    model = nn.Sequential(
        nn.Embedding(11, 6),
        Learned((9, 6), lambda x, w: x + w[:7]),
        Residual(nn.LayerNorm(6), Attention(6, real[:, None].expand(4, 7, 7))),
        nn.GELU("tanh"),
        Parallel(
            head(lambda x: (x * real[..., None]).sum(1) / lengths[:, None], nn.Linear(6, 3)),
            head(lambda x: x.masked_fill(~real[..., None], -torch.inf).amax(1), nn.Linear(6, 2), nn.Sigmoid()),
            head(lambda x: x[:, 0], nn.Linear(6, 2)),
            head(lambda x: x[range(4), lengths - 1], nn.Linear(6, 2)),
            nn.Linear(6, 3),
        ),
    )
    model, labels, tags = (
        randomised(model),
        torch.tensor([2, 0, 1, 2]),
        torch.randint(3, (4, 7)).masked_fill(~real, -100),
    )
    values, weights = torch.rand(4, 2).double(), torch.tensor([0.5, 0, 2, 0.25]).double()

    def losses():
        mean, largest, first, last, each = model(tokens)
        terms = [
            (F.cross_entropy(mean, labels, reduction="none") * weights).sum() / weights.sum(),
            F.huber_loss(largest, values, delta=0.2),
            F.binary_cross_entropy_with_logits(first, values, pos_weight=torch.tensor(3.0)),
            ((last - values).abs().mean(1) * weights).sum() / weights.sum(),
            F.cross_entropy(each.flatten(0, 1), tags.flatten()),
        ]
        return [sum(weight * term for weight, term in zip((1, 4, 0.5, 1, 2), terms, strict=True)), *terms]

    inputs = {
        "tokens": tokens,
        "lengths": lengths,
        "labels": labels,
        "tags": tags,
        "values": values,
        "weights": weights,
    }
    return trained("encoder", model, losses) | {f"encoder/{name}": tensor for name, tensor in inputs.items()}


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(*sizes, bias=False) for sizes in ((6, 10), (6, 10), (10, 6))
        )

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def rules(name):
    """AdamW, with layer 0 frozen for steps 1, 2 and 5; Muon with two settings; and SGD."""
    torch.manual_seed(1)
    model = randomised(nn.Sequential(nn.Linear(5, 6), Attention(6), SwiGlu(), nn.Linear(6, 3)))
    inputs, targets = torch.randn(6, 4, 5, 5).double(), torch.randn(6, 4, 5, 3).double()
    tensors = state("rules/start", model) | {
        "rules/inputs": inputs.flatten(0, 2),
        "rules/targets": targets.flatten(0, 2),
    }
    optimizers = [
        torch.optim.AdamW([*model[0].parameters(), model[3].weight], lr=0.02),
        torch.optim.Muon(model[1].parameters(), lr=0.05, momentum=0.8, nesterov=False, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Muon(model[2].parameters(), lr=0.03),
        torch.optim.SGD([model[3].bias], lr=0.1, momentum=0.5),
    ]
    for step, (x, target) in enumerate(zip(inputs, targets, strict=True), 1):
        model[0].requires_grad_(step not in (1, 2, 5))
        model.zero_grad()
        F.mse_loss(model(x), target).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        for optimizer in optimizers:
            optimizer.step()
    return tensors | state(f"rules/{name}", model)


def residual():
    """Its channels are multiples of 8, as in the nets that cuDNN runs."""
    torch.manual_seed(2)

    def conv(channels, out, kernel, stride):
        return nn.Conv2d(channels, out, kernel, stride, kernel // 2, bias=False)

    body = nn.Sequential(conv(8, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, groups=16))
    model = nn.Sequential(
        Function(lambda x: x.view(-1, 21, 18, 3).permute(0, 3, 1, 2)),
        conv(3, 8, 5, 2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Parallel(body, conv(8, 16, 1, 2)),
        Function(sum),
        nn.ReLU(),
        nn.Conv2d(16, 8, (2, 3), groups=2),
        Function(lambda x: x.mean((2, 3))),
    )
    model, pixels, labels = randomised(model), torch.randn(4, 21 * 18 * 3).double(), torch.tensor([0, 7, 2, 5])
    tensors = trained("residual", model, lambda: [F.cross_entropy(model(pixels), labels)])
    return tensors | {"residual/pixels": pixels, "residual/labels": labels}


def long_matrices():
    """One step of Muon on a tall matrix and on a wide one."""
    torch.manual_seed(3)
    model = randomised(nn.Sequential(nn.Linear(6, 21, bias=False), nn.Linear(21, 5, bias=False)))
    inputs, targets = torch.randn(30, 6).double(), torch.randn(30, 5).double()
    tensors = state("long/start", model) | {"long/inputs": inputs, "long/targets": targets}
    F.mse_loss(model(inputs), targets).backward()
    torch.optim.Muon(model.parameters(), lr=0.5).step()
    return tensors | state("long/end", model)


def main(output):
    torch.manual_seed(0)
    tensors = images() | encoder() | rules("end") | residual()
    # PyTorch orthogonalises in bf16. Without that rounding, the comparison can be close.
    with mock.patch.object(torch, "bfloat16", torch.float64):
        tensors |= rules("unrounded") | long_matrices()
    save_file(
        {name: t.detach().float().contiguous() for name, t in tensors.items()}, output, {"torch": torch.__version__}
    )


if __name__ == "__main__":
    main(sys.argv[1])
