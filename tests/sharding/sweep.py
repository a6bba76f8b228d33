"""Seeded training cases on awkward meshes, and the subprocess that runs them.

XLA reports some partitioning faults by aborting the process, and others only in its C++ log. A subprocess turns both
into the failure of one named case. `python -m tests.sharding.sweep` is that subprocess: it reads one case a line from
stdin, as JSON, and answers each with a line on stdout.
"""

import dataclasses
import json
import math
import os
import random
import select
import subprocess
import sys
import traceback
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jaxmp
from jaxmp.models import GLM4MoEConfig, GLMConfig, LlamaConfig, T5Config
from jaxmp.nn.building import blueprint
from jaxmp.nn.setup import Setup
from jaxmp.sharding.mesh import KNOWN_AXES
from tests.helpers import arrays

MAX_DEVICE_COUNT = 48  # five axes, one of them of size 3
TIMEOUT_SECONDS = 600  # only a hang takes this long
REMATERIALIZATION_WARNING = "Involuntary full rematerialization"
RELATIVE_TOLERANCE = 1e-4  # of the loss, and of each gradient's largest element
CONFIG_CLASSES = {"llama": LlamaConfig, "sparse": GLM4MoEConfig, "glm": GLMConfig, "t5": T5Config}


@dataclasses.dataclass(frozen=True)
class Case:
    """One AdamW step of a model of `family`, on a mesh with the axis sizes in `mesh`."""

    mesh: dict[str, int]
    family: str
    config: dict[str, object]
    batch_size: int = 8
    seq_length: int = 13
    fsdp: bool = False
    sequence_parallel: bool = False
    shard_optimizer: bool = False


def draw_case(seed):
    """The case of `seed`. Five consecutive seeds have meshes of one to five axes, and four have each family."""
    generator = random.Random(seed)
    family = list(CONFIG_CLASSES)[seed % len(CONFIG_CLASSES)]
    return Case(
        mesh=_draw_mesh(generator, axis_count=seed % len(KNOWN_AXES) + 1),
        family=family,
        config=_draw_config(generator, family),
        batch_size=generator.choice([4, 5, 6, 8, 12]),
        seq_length=generator.choice([7, 10, 12, 13]),
        fsdp=generator.random() < 0.3,
        sequence_parallel=generator.random() < 0.2,
        shard_optimizer=generator.random() < 0.2,
    )


def _draw_mesh(generator, axis_count):
    axes = generator.sample(KNOWN_AXES, axis_count)
    while True:
        sizes = {axis: generator.choice([2, 2, 3, 3, 4, 5, 6]) for axis in KNOWN_AXES if axis in axes}
        if math.prod(sizes.values()) <= MAX_DEVICE_COUNT:
            return sizes


def _draw_config(generator, family):
    """Each size may be a multiple of a mesh axis, share only a factor with it, or be coprime to it."""
    head_count, kv_head_count = generator.choice([(2, 1), (3, 1), (3, 3), (4, 2), (5, 5), (6, 2), (6, 3), (12, 4)])
    config = {
        "vocab_size": generator.choice([50, 61, 63, 64, 72]),
        "num_layers": generator.choice([2, 3, 5, 7]),
        "num_heads": head_count,
        "dropout": generator.choice([0.0, 0.1]),
    }
    if family == "glm":
        return config | {"hidden_size": head_count * generator.choice([4, 5, 6]), "max_positions": 17}
    config |= {
        "hidden_size": generator.choice([18, 20, 24, 32, 35]),
        "mlp_size": generator.choice([14, 20, 23, 27, 48]),
        "head_dim": generator.choice([4, 8, 12]),
    }
    if family == "t5":
        return config
    config |= {"num_kv_heads": kv_head_count, "init_std": 0.2}
    if family == "llama":
        return config
    return config | {
        "num_experts": generator.choice([3, 4, 5, 6]),
        "experts_per_token": 2,
        "expert_size": generator.choice([7, 10, 12]),
        "num_dense_layers": generator.choice([None, None, 1]),
        "balance_loss": 0.1,
    }


class CaseRunner:
    """Runs cases in one subprocess, which it replaces after an abort or a timeout."""

    def __init__(self, log_path):
        self.log_path = log_path
        self.process = None

    def find_faults(self, case):
        """A message for each fault of `case`: an abort, a rematerialization, or a difference from one device."""
        process = self.process or self._start_process()
        log_offset = self.log_path.stat().st_size
        print(json.dumps(dataclasses.asdict(case)), file=process.stdin, flush=True)
        is_ready, _, _ = select.select([process.stdout], [], [], TIMEOUT_SECONDS)
        response = process.stdout.readline() if is_ready else ""
        if not response:
            self.stop_process()
        log = self.log_path.read_bytes()[log_offset:].decode(errors="replace")
        if not response:
            cause = f"ended with status {process.returncode}" if is_ready else f"exceeded {TIMEOUT_SECONDS} s"
            return [f"The subprocess {cause}:\n{log}"]
        return [line for line in log.splitlines() if REMATERIALIZATION_WARNING in line] + json.loads(response)

    def stop_process(self):
        if self.process is not None:
            with self.process:
                self.process.kill()
            self.process = None

    def _start_process(self):
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(MAX_DEVICE_COUNT),
            "PJRT_NPROC": str(4 * MAX_DEVICE_COUNT),
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # a cache hit skips the partitioner, and so its warnings
            "TF_CPP_MIN_LOG_LEVEL": "1",
        }
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        return self.process


def make_batch(case):
    generator = np.random.default_rng(0)
    ids = generator.integers(3, case.config["vocab_size"], (case.batch_size, case.seq_length))
    mask = np.arange(case.seq_length) < generator.integers(3, case.seq_length + 1, (case.batch_size, 1))
    batch = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
    if case.family == "glm":
        batch["prefix_length"] = generator.integers(1, 3, case.batch_size)
    if case.family == "t5":
        batch["labels"] = batch["labels"][:, :6]
    return batch


def make_step(case):
    """NumPy draws the weights, because compiling `jaxmp.init` takes as long as compiling the step."""
    generator = np.random.default_rng(0)

    def draw_array(shape):
        if jax.dtypes.issubdtype(shape.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(generator.integers(2**32, size=(*shape.shape, 2), dtype=np.uint32))
        is_float = np.issubdtype(shape.dtype, np.floating)
        return (generator.normal(0, 0.3, shape.shape) if is_float else np.zeros(shape.shape)).astype(shape.dtype)

    graphdef, shapes = nnx.split(blueprint(CONFIG_CLASSES[case.family](**case.config).build, Setup()))
    model = nnx.merge(graphdef, jax.tree.map(draw_array, shapes))
    rules = {"seq": ("context", "model")} if case.sequence_parallel else None
    jaxmp.shard(model, jaxmp.make_mesh(**case.mesh), fsdp=case.fsdp, rules=rules)
    optimizer = jaxmp.AdamW(1e-3, warmup=0, clip=1e9).build(steps=10)
    return jaxmp.train_step(model, optimizer, shard_optimizer=case.shard_optimizer)


def compute_results(case):
    """The loss, the gradient's norm, and Adam's first moments, which after one step are the scaled gradients."""
    step = make_step(case)
    metrics = jax.device_get(step(make_batch(case)))
    state = arrays({"state": step.optimizer_state}, "")
    moments = {path: moment for path, moment in state.items() if ".mu." in path}
    assert moments and not metrics["skipped"]
    return moments | {name: metrics[name] for name in ("loss", "grad_norm")}


def compare_with_one_device(case):
    """A message for each result of `case` that differs from the one-device run's."""
    actual = compute_results(case)
    expected = compute_results(dataclasses.replace(case, mesh={}))
    assert actual.keys() == expected.keys()
    rounding_error = 1e-8 * expected["grad_norm"]  # some gradients, such as a key bias's, are zero but for rounding
    messages = []
    for name, values in expected.items():
        error = np.abs(actual[name] - values).max()
        tolerance = RELATIVE_TOLERANCE * np.abs(values).max() + rounding_error
        if not error <= tolerance:
            messages.append(f"{name} differs from one device's by {error:.3g}; the tolerance is {tolerance:.3g}.")
    return messages


def serve_cases():
    for line in sys.stdin:
        try:
            messages = compare_with_one_device(Case(**json.loads(line)))
        except Exception:
            messages = [traceback.format_exc()]
        print(json.dumps(messages), flush=True)


if __name__ == "__main__":
    serve_cases()
