"""Models by their names on the Hugging Face hub."""

import re
from pathlib import Path

from laminate.report import Refusal, printable

SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
WEIGHTS = ["model.safetensors", "model-*.safetensors"]
ADAPTER = ["adapter_model.safetensors"]


def resolve(name: str, option: str, *, weights: bool) -> str:
    """Downloads OWNER/NAME, unless that is a path, and returns its folder. Any other name is returned as it is."""
    if not re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name) or Path(name).exists():
        return name
    from huggingface_hub import snapshot_download

    try:
        return str(
            snapshot_download(name, allow_patterns=SETTINGS + (ADAPTER if option == "--adapter" else WEIGHTS * weights))
        )
    except Exception as error:  # the hub's, the network's or the disk's
        why = printable(f"{type(error).__name__}: {error}".splitlines()[0], 120)
        raise Refusal(f"{option} {name}: no such folder, and the hub did not give it ({why})") from None
