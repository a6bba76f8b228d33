"""The output folder of transformers' Trainer, with a folder `checkpoint-N` for each save."""

import re
from pathlib import Path

from jaxmp.converters.layouts.settings import Settings
from jaxmp.errors import JaxmpError

_OWN_WEIGHTS = ("*.safetensors", "*model*.bin", "*.pth", "mp_rank_*.pt", "latest*", "jaxmp.json")


def saves_in(folder: Path) -> dict[int, Path]:
    """By step. Empty unless they are all that `folder` has: the model that it holds itself is the final one."""
    if not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _OWN_WEIGHTS):
        return {}
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.iterdir() if path.is_dir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def pick_save(folder: Path, tag: str | None) -> Path:
    """The save that `tag` names: a step, "best" or "latest". By default, the latest."""
    saves = saves_in(folder)
    latest = saves[max(saves)]
    if tag in (None, "latest"):
        return latest
    name = str(tag).removeprefix("checkpoint-")
    if name == "best" and (latest / "trainer_state.json").exists():
        best = Settings.read(latest / "trainer_state.json").get("best_model_checkpoint", str, "")
        name = best.rpartition("checkpoint-")[2].rstrip("/\\")
    if not name.isdecimal() or int(name) not in saves:
        raise JaxmpError(f"{folder} has no save {tag!r}. Choose one of {', '.join(map(str, saves))} with --tag.")
    return saves[int(name)]
