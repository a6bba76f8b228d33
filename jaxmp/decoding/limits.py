"""How much one call may generate. A request past these is refused before anything is compiled."""

import math

import jax
import psutil

from jaxmp.errors import JaxmpError, whole_number
from jaxmp.sharding.placement import Placement

MOST_NEW_TOKENS = 2**20
MOST_SLOTS = 2**30  # of one prompt's cache, which is indexed in 32 bits


def check_new_tokens(max_new_tokens: int) -> int:
    if whole_number("max_new_tokens", max_new_tokens) > MOST_NEW_TOKENS:
        raise JaxmpError(f"max_new_tokens is {max_new_tokens:,}, but the limit is {MOST_NEW_TOKENS:,}. Ask for fewer.")
    return int(max_new_tokens)


def check_slots(lanes: int, capacity: int) -> None:
    if lanes * capacity > MOST_SLOTS:
        raise JaxmpError(
            f"{lanes:,} beams or samples of {capacity:,} tokens pass the limit of {MOST_SLOTS:,} tokens a prompt. "
            "Lower num_beams, num_return_sequences or max_new_tokens."
        )


def check_cache_fits(past: object, placement: Placement) -> None:
    """`past` has the shapes of the key/value cache, which is made at its full length."""
    needed = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(past))
    memory = _memory(placement)
    if needed > memory:
        raise JaxmpError(
            f"The key/value cache would take {needed / 1e9:,.1f} GB, but the limit is the devices' memory, "
            f"{memory / 1e9:,.1f} GB. Lower max_new_tokens or num_beams, or give fewer or shorter prompts."
        )


def _memory(placement: Placement) -> float:
    """The bytes that all the mesh's devices can hold together."""
    if placement.platform == "cpu":  # a host's devices share its memory
        return psutil.virtual_memory().total * jax.process_count()
    stats = (placement.device or jax.local_devices()[0]).memory_stats() or {}
    devices = 1 if placement.mesh is None else placement.mesh.size
    return stats.get("bytes_limit", math.inf) * devices
