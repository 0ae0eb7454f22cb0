"""PyTorch baselines for the networks benchmark: transformers' BERT and ViT, and torchvision's ResNet-18 channels-last.

Weights, gradients and the fused AdamW's moments are all bf16. A case is named as ours is: networks/cuda/vit/128.
The variants are `eager`, and torch.compile's modes.
"""

import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common.timing import main, report

VARIANTS = ("eager", "default", "reduce-overhead", "max-autotune")


def classifier(name: str, sizes: list[int]) -> tuple[nn.Module, Callable[[], Tensor], int]:
    """The model, a function that gives its logits on a random batch, and the number of classes."""
    import transformers

    # There is no padding, but under torch.compile some releases form a mask anyway, which slows attention down.
    for family in ("bert", "vit"):
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        vars(module)["create_bidirectional_mask"] = lambda **_: None
    if name == "bert":
        bert = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=2))
        tokens, segments = torch.randint(30522, sizes), torch.randint(2, sizes)
        return bert, lambda: bert(tokens, token_type_ids=segments).logits, 2
    pixels = torch.randint(256, (*sizes, 224, 224, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    if name == "vit":
        vit = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
        return vit, lambda: vit(pixels / 127.5 - 1).logits, 1000
    from torchvision.models import resnet18

    resnet = resnet18().to(memory_format=torch.channels_last)
    return resnet, lambda: resnet(pixels / 127.5 - 1), 1000


def measure(case: str, variant: str) -> None:
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    torch.backends.cudnn.benchmark = True
    name, shape = case.split("/")[2:]
    sizes = [int(size) for size in shape.split("x")]
    model, logits, classes = classifier(name, sizes)
    labels = torch.randint(classes, sizes[:1])
    torch.set_default_device(None)  # torch.compile would have to trace its hook
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def plain_loss() -> Tensor:
        return F.cross_entropy(logits().float(), labels)

    loss = plain_loss if variant == "eager" else torch.compile(plain_loss, mode=variant)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(loss())
        optimizer.step()

    # A CUDA graph's tensors count as freed once it is captured, so the modes that use one have no peak to report.
    unknown = {} if variant in ("eager", "default") else {"peak_bytes": None}
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        report(step, device="cuda", runs=20, case=case, variant=variant, **unknown)


if __name__ == "__main__":
    main(__doc__, r"networks/cuda/(bert/\d+x\d+|(vit|resnet)/\d+)", VARIANTS, measure)
