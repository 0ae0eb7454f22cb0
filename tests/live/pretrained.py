"""Checks that the published BERT, ViT and ResNet-18 give PyTorch's outputs, and its weights after three steps.

usage: pretrained.py BUILD/tests/fine_tune      It needs transformers and timm, and downloads 830 MB.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import BertForSequenceClassification, ViTForImageClassification

# Of the logits before and after, and of the changes to the weights and to the running statistics.
TOLERANCE = 1e-7


def images(mean, deviation):
    """Smooth random pictures, as rows of bytes and as PyTorch takes them."""
    pixels = (255 * torch.nn.functional.interpolate(torch.rand(4, 3, 9, 9), size=224, mode="bilinear")).round()
    mean, deviation = torch.tensor([mean, deviation], dtype=torch.float64)[..., None, None]
    x = (pixels.double() / 255 - mean) / deviation
    return {"input": pixels.permute(0, 2, 3, 1).flatten(1).int()}, x


def bert(name):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = BertForSequenceClassification.from_pretrained(name, num_labels=3, **no_dropout)
    lengths, places = torch.tensor([[80], [33], [5], [64]]), torch.arange(80)
    real = places < lengths
    tokens, segments = torch.randint(1000, 30000, (4, 80)) * real, (places > lengths // 2).long() * real
    batch = {"input": tokens, "segments": segments, "lengths": lengths}
    return model, batch, lambda: model(tokens, real, segments).logits


def vit(name):
    model, (batch, x) = ViTForImageClassification.from_pretrained(name), images([0.5] * 3, [0.5] * 3)
    return model, batch, lambda: model(x).logits


def resnet(name):
    model = timm.create_model(f"hf_hub:{name}", pretrained=True)
    batch, x = images(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return model, batch, lambda: model(x)


def write_case(folder, model, batch, logits):
    """Both sides compute in float64. In float32, PyTorch's ResNet is a tenth away from itself after these steps."""
    head = {name: t for name, t in model.state_dict().items() if name.startswith("classifier")}
    save_file(head, folder / "head.safetensors")
    model.double().eval()
    batch |= {"before": logits().detach(), "labels": torch.tensor([[2], [0], [1], [2]])}
    optimizer = torch.optim.SGD(model.train().parameters(), lr=2**-10, momentum=0.875)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(), batch["labels"].flatten()).backward()
        optimizer.step()
    model.eval()
    save_file(
        {name: t.contiguous() for name, t in (batch | {"after": logits().detach()}).items()},
        folder / "batch.safetensors",
    )
    if hasattr(model, "save_pretrained"):  # which restores the published names
        model.save_pretrained(folder)
        (folder / "model.safetensors").rename(folder / "trained.safetensors")
    else:
        save_file(model.state_dict(), folder / "trained.safetensors")


def main(program):
    torch.manual_seed(0)
    failed = False
    nets = {resnet: "timm/resnet18.a1_in1k", bert: "google-bert/bert-base-uncased", vit: "google/vit-base-patch16-224"}
    for make, name in nets.items():
        with tempfile.TemporaryDirectory() as folder:
            write_case(Path(folder), *make(name))
            command = [program, make.__name__, hf_hub_download(name, "model.safetensors"), folder]
            errors = [float(word) for word in subprocess.check_output(command).split()]
        print(f"{name}: relative errors", *(f"{error:.1e}" for error in errors), flush=True)
        failed |= not (len(errors) == 4 and all(error < TOLERANCE for error in errors))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
