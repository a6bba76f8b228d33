"""The small training job that the checks of meshes, runners, packing and resuming share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxmp.checkpoint.weights import tensors_of
from jaxmp.kernels.array_ops import round_up
from jaxmp.models import LlamaConfig
from jaxmp.nn.arrangement import ARRANGEMENT, Arrangement
from jaxmp.nn.building import init
from jaxmp.nn.setup import placement_of
from jaxmp.selftest.outcome import Arrays, Outcome, compare
from jaxmp.sharding.mesh import make_mesh
from jaxmp.training.arranging import Batch
from jaxmp.training.step import TrainStep, train_step

LIMIT = 1e-3  # as in `check`
STEPS = 3
# Primes, so that no usual mesh divides them.
_HEADS = 13
_VOCABULARY = 251
_LENGTH = 24
# With a small epsilon, Adam would blow up the rounding errors of gradients near zero.
_OPTIMIZER = optax.adam(1e-3, eps=1e-4)


@dataclass(frozen=True)
class Trained:
    first_weights: Arrays
    results: Arrays  # the losses, the first step's gradients, and what the steps did to the weights


class TinyJob:
    """A LLaMA in float32 with every kind of dropout on, and a batch for each step."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.devices = list(devices)
        self.lengths = np.linspace(_LENGTH, _LENGTH // 4, round_up(8, len(devices))).astype(np.int32)
        self.config = LlamaConfig(
            vocab_size=_VOCABULARY,
            hidden_size=round_up(48, len(devices)),  # so that no weight is padded
            mlp_size=round_up(96, len(devices)),
            num_layers=2,
            num_heads=_HEADS,
            head_dim=8,
            dropout=0.1,
            attention_dropout=0.1,
            init_std=0.1,
        )

    def mesh(self, data: int = 1, model: int = 1) -> Mesh:
        return make_mesh(data, model, devices=self.devices)

    def batch(self, number: int) -> Batch:
        """Rows differ in their number of labels, so that a mean of each shard's means would be wrong."""
        ids = np.random.default_rng(number).integers(0, _VOCABULARY, (len(self.lengths), _LENGTH))
        return {"input_ids": ids, "labels": np.where(np.arange(_LENGTH) < self.lengths[:, None], ids, -100)}

    def packed_batch(self, number: int, shards: int) -> Batch:
        """The same, as a `Trainer` packs it."""
        size = int(self.lengths.reshape(shards, -1).sum(1).max())
        examples = np.arange(len(self.lengths))
        packed = Arrangement(examples=examples, lengths=(self.lengths,), sizes=(size,), rows=shards)
        return {**self.batch(number), ARRANGEMENT: packed}

    def start(self, mesh: Mesh, *, fsdp: bool = False, runner: str = "auto", seed: int = 0) -> TrainStep:
        model = init(self.config.build, mesh=mesh, fsdp=fsdp, seed=seed)
        return train_step(model, _OPTIMIZER, runner=runner, seed=seed)

    def advance(self, step: TrainStep, packed: bool = False) -> float:
        """Take the next step, and return its loss."""
        shards = placement_of(step.model).ways("batch")
        batch = self.packed_batch(step.count, shards) if packed else self.batch(step.count)
        return float(step(batch)["loss"])

    def train(self, step: TrainStep, packed: bool = False) -> Trained:
        first_weights = weights_of(step)
        losses = [self.advance(step, packed)]
        gradients = arrays_of(step.optimizer_state[0].mu)  # Adam's first moment, now a tenth of the gradients
        losses += [self.advance(step, packed) for _ in range(STEPS - 1)]
        results = {f"the loss of step {number}": np.array(loss) for number, loss in enumerate(losses, 1)}
        results |= {f"the gradient of {path}": gradient for path, gradient in gradients.items()}
        results |= {f"the change of {path}": last - first_weights[path] for path, last in weights_of(step).items()}
        return Trained(first_weights, results)

    @functools.cached_property
    def on_one_device(self) -> Trained:
        """The reference. Its layers are scanned."""
        return self.train(self.start(self.mesh(), runner="scanned"))

    def compare_with_one_device(self, step: TrainStep, packed: bool = False) -> Outcome:
        """Train with a fresh `step`, and compare the run with the reference."""
        wanted = self.on_one_device
        found = self.train(step, packed)
        start = compare(found.first_weights, wanted.first_weights, limit=0)
        if start.failed:
            return Outcome(verdict="mismatch", figure=start.figure, limit=0, note=f"initial weights: {start.note}")
        return compare(found.results, wanted.results, LIMIT)


def weights_of(step: TrainStep) -> Arrays:
    return arrays_of(nnx.state(step.model, nnx.Param))


def arrays_of(tree: object, group: str | None = None) -> dict[str, np.ndarray]:
    """Copies on the host, by their paths in a checkpoint."""
    return {path: np.array(tensor.read()) for path, tensor in tensors_of(tree, group).items()}
