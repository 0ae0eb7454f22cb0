"""What the front must know of a --model before the program opens it."""

import json
from pathlib import Path

from laminate.report import Refusal

BYTES = 256
BYTE_PRESET, BYTE_PRESET_CONTEXT = "tiny", 128
LONGEST_STREAM_ROW = 512  # by the program's default


def setting(model: str, *names: str) -> int | None:
    """The first of these numbers that the model's config has. A preset has no config."""
    config = Path(model) if Path(model).is_file() else Path(model, "config.json")
    try:
        settings = dict(json.loads(config.read_text("utf-8-sig"))) if config.exists() else {}
        settings = dict(settings.get("text_config") or settings)
        return next((int(settings[name]) for name in names if settings.get(name)), None)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise Refusal(f"cannot read {config}: {error}") from None


def context(model: str) -> int | None:
    return setting(model, "max_position_embeddings", "n_positions")


def stream_row(model: str) -> int:
    """The program's default --seq."""
    longest = BYTE_PRESET_CONTEXT if model == BYTE_PRESET else context(model)
    return min(longest or LONGEST_STREAM_ROW, LONGEST_STREAM_ROW)


def reads_bytes(model: str) -> bool:
    """Also true of a path that does not say, which is left to the program to judge."""
    if model == BYTE_PRESET or model.endswith(".safetensors"):
        return True
    return Path(model).exists() and setting(model, "vocab_size") in (BYTES, None)


def why_no_tokenizer(model: str | None, needer: str) -> str:
    """Most often, --model names a run or an adapter."""
    if not model:
        return f"{needer} needs a tokenizer; name one with --tokenizer"
    folder = Path(model)
    if not (folder / "config.json").exists():
        if (folder / "model/config.json").exists():
            return f"--model {model} has no config.json; for the model that was trained there, give {folder / 'model'}"
        for adapter in (folder, folder / "adapter"):
            if (adapter / "adapter_config.json").exists():
                return f"--model {model} has only an adapter; give its base as --model, and --adapter {adapter}"
    fault = "has none" if folder.exists() else "is not a folder that has one"
    return f"{needer} needs a tokenizer, but --model {model} {fault}; name one with --tokenizer"
