"""The processes that hold a mesh, and how they agree on things."""

import json
from collections import Counter
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from jaxmp.errors import JaxmpError
from jaxmp.internals import coordinator
from jaxmp.types import Json

# A process may be busy for long, as when it tokenises a corpus. A dead one is found by its missing heartbeat.
_PATIENCE_MS = 7 * 24 * 3600 * 1000
# How many channels each set of processes has opened. The count gives a channel the same name in all of them.
_channels: Counter[tuple[int, ...]] = Counter()


class Hosts:
    """A channel between the processes of `mesh`; without a mesh, this process alone.

    It goes through `jax.distributed`'s coordinator rather than the devices, so a background thread may use it
    while a step runs. Every process must open its channels, and use each of them, in the same order.
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        self.rank = 0
        self.ranks: tuple[int, ...] = (0,)
        if mesh is not None:
            self.rank = jax.process_index()
            self.ranks = tuple(sorted({device.process_index for device in mesh.devices.flat}))
        self.first = self.rank == self.ranks[0]
        _channels[self.ranks] += 1
        self._name = f"jaxmp/{hash(self.ranks)}/{_channels[self.ranks]}"
        self._round = 0

    def __len__(self) -> int:
        return len(self.ranks)

    def exchange[T](self, value: T) -> list[T]:
        """Every process's `value`, which JSON must be able to hold, by rank."""
        if len(self) == 1:
            return [value]
        client = coordinator()
        self._round += 1
        folder = f"{self._name}/{self._round}"
        client.key_value_set(f"{folder}/{self.rank:08d}", json.dumps(value))
        client.wait_at_barrier(self._name, _PATIENCE_MS, list(self.ranks))
        if self.first:
            client.key_value_delete(f"{self._name}/{self._round - 1}")
        return [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]

    def together[T](self, work: Callable[[], T]) -> list[T]:
        """Every process's `work()`. If it raises in one, it raises in all, so that none is left waiting."""
        try:
            value = work()
        except Exception as error:
            self.exchange({"error": str(error), "system": isinstance(error, OSError)})
            raise
        outcomes: list[dict[str, Json]] = self.exchange({"value": value})
        for rank, outcome in zip(self.ranks, outcomes, strict=True):
            if "error" in outcome:
                error_type = OSError if outcome["system"] else JaxmpError
                raise error_type(f"In process {rank}: {outcome['error']}")
        return [outcome["value"] for outcome in outcomes]

    def on_first[T](self, work: Callable[[], T]) -> T:
        """The result of `work()`, which the first process runs for all."""

        def own_result() -> list[T]:
            return [work()] if self.first else []

        [result] = self.together(own_result)[0]
        return result
