"""Name maps. A dialect is one framework's way of storing one architecture, for import and export alike.

Each module of this package lists its own in `DIALECTS`. No checkpoint may match more than one.
"""

import importlib
import pkgutil

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect
from jaxmp.errors import JaxmpError, some
from jaxmp.models.config import Config

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

DIALECTS: tuple[Dialect[Config], ...] = tuple(
    dialect for module in _MODULES for dialect in getattr(module, "DIALECTS", ())
)


def find_dialect(shards: Shards) -> Dialect[Config]:
    """The dialect that reads these files."""
    candidates = [dialect for dialect in DIALECTS if dialect.layout == shards.layout]
    for dialect in candidates:
        if dialect.matches(shards):
            return dialect
    kind = shards.settings.values.get("model_type") or shards.settings.values.get("model_class")
    seen = f"{shards.settings.path} names {kind!r:.80}" if kind else f"its tensors are {some(shards.names) or 'none'}"
    known = "; ".join(dialect.title for dialect in candidates)
    raise JaxmpError(f"Unknown architecture in {shards.folder}: {seen}. Supported in this layout: {known}.")


def dialect_for(config: Config, target: str) -> Dialect[Config]:
    """The dialect that `--to target` writes for this model."""
    writers = {
        dialect.target: dialect for dialect in DIALECTS if dialect.target and dialect.config_type is type(config)
    }
    if target not in writers:
        raise JaxmpError(
            f"A {config.architecture} model cannot be written --to {target}. Use --to {' or '.join(writers)}."
        )
    return writers[target]
