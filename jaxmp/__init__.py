"""Run PyTorch-born transformers on any JAX device mesh, with the same results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from jaxmp import models, nn, tasks
    from jaxmp.analysis.check import check
    from jaxmp.analysis.explain import explain
    from jaxmp.api import load, load_tokenizer, restore
    from jaxmp.checkpoint.model import save
    from jaxmp.decoding.generate import generate, stream
    from jaxmp.errors import JaxmpError, JaxmpWarning
    from jaxmp.launchers import join_hosts
    from jaxmp.nn.adapters import without_adapters
    from jaxmp.nn.building import init, shard
    from jaxmp.nn.lora import add_lora, merge_lora
    from jaxmp.nn.prefix import add_prefix
    from jaxmp.nn.resize import resize_embeddings
    from jaxmp.planning import plan
    from jaxmp.sharding.mesh import make_mesh
    from jaxmp.training.log_probs import token_log_probs
    from jaxmp.training.loss import lm_loss
    from jaxmp.training.optimizer import AdamW
    from jaxmp.training.step import train_step
    from jaxmp.training.trainer import Trainer

__all__ = [
    "AdamW",
    "JaxmpError",
    "JaxmpWarning",
    "Trainer",
    "add_lora",
    "add_prefix",
    "check",
    "explain",
    "generate",
    "init",
    "join_hosts",
    "lm_loss",
    "load",
    "load_tokenizer",
    "make_mesh",
    "merge_lora",
    "models",
    "nn",
    "plan",
    "resize_embeddings",
    "restore",
    "save",
    "shard",
    "stream",
    "tasks",
    "token_log_probs",
    "train_step",
    "without_adapters",
]

# Names resolve on first use, so that importing jaxmp touches nothing and `--help` needs no JAX.
_HOMES = {
    "analysis.check": ("check",),
    "analysis.explain": ("explain",),
    "api": ("load", "load_tokenizer", "restore"),
    "checkpoint.model": ("save",),
    "decoding.generate": ("generate", "stream"),
    "errors": ("JaxmpError", "JaxmpWarning"),
    "launchers": ("join_hosts",),
    "nn.adapters": ("without_adapters",),
    "nn.lora": ("add_lora", "merge_lora"),
    "nn.prefix": ("add_prefix",),
    "nn.resize": ("resize_embeddings",),
    "planning": ("plan",),
    "sharding.mesh": ("make_mesh",),
    "nn.building": ("init", "shard"),
    "training.log_probs": ("token_log_probs",),
    "training.loss": ("lm_loss",),
    "training.optimizer": ("AdamW",),
    "training.step": ("train_step",),
    "training.trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    if name in ("models", "nn", "tasks"):
        return import_module(f"jaxmp.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"jaxmp.{home}"), name)
    raise AttributeError(f"module 'jaxmp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
