"""The speed of a training step and of decoding, beside that of bare matrix products on the same devices."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmp.decoding.generate import generate
from jaxmp.kernels.matmul.api import matmul
from jaxmp.models import LlamaConfig
from jaxmp.nn.building import init
from jaxmp.selftest.meshes import mesh_name
from jaxmp.selftest.outcome import Checks, Outcome
from jaxmp.sharding.mesh import make_mesh
from jaxmp.training.step import train_step

_PROMPT_LENGTH = 16
_NEW_TOKENS = 64
_ROUNDS = 3
_LARGE_MEMORY = 12e9  # bytes of a device


@dataclass(frozen=True)
class Size:
    """A LLaMA, the rows and length of each device's batch, and how many calls are timed together."""

    width: int
    layers: int
    vocabulary: int
    rows: int
    length: int
    calls: int

    @property
    def config(self) -> LlamaConfig:
        return LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            mlp_size=4 * self.width,
            num_layers=self.layers,
            num_heads=self.width // 64,
            tie_embeddings=True,  # so that every matrix takes part in a product
        )


CPU = Size(width=512, layers=4, vocabulary=8192, rows=2, length=256, calls=1)
SMALL_GPU = Size(width=1024, layers=4, vocabulary=32000, rows=2, length=1024, calls=10)
GPU = Size(width=2048, layers=4, vocabulary=32000, rows=4, length=1024, calls=10)


def speed_checks(devices: Sequence[jax.Device]) -> Checks:
    first = devices[0]
    if first.platform == "cpu":
        size, dtype = CPU, "float32"
        devices = [first]  # it has every core already
    else:
        memory = (first.memory_stats() or {}).get("bytes_limit", 0)
        size = GPU if memory >= _LARGE_MEMORY else SMALL_GPU
        before_ampere = str(getattr(first, "compute_capability", "")).startswith(("5.", "6.", "7."))
        dtype = "float16" if before_ampere else "bfloat16"
    where = mesh_name(len(devices), 1) if len(devices) > 1 else "one device"
    yield f"training, {dtype}, {where}", partial(_time_training, size, dtype, make_mesh(len(devices), devices=devices))
    yield f"decoding, {dtype}, one device", partial(_time_decoding, size, dtype, make_mesh(devices=[first]))


def _time_training(size: Size, dtype: str, mesh: Mesh) -> Outcome:
    model = init(size.config.build, mesh=mesh, dtype=dtype)
    step = train_step(model, optax.adamw(1e-5))
    ids = np.random.default_rng(0).integers(0, size.vocabulary, (size.rows * mesh.size, size.length))
    batch = {"input_ids": ids, "labels": ids}
    seconds = _seconds(lambda: step(batch), size.calls)
    loss = float(step(batch)["loss"])
    if not math.isfinite(loss):
        return Outcome(verdict="mismatch", note=f"the loss is {loss}")

    # A token meets each weight in three products: one forward and two backward.
    flops = 6 * ids.size * _count_weights(model) / seconds
    mlp = size.config.mlp_size, size.width
    bare_seconds = _product_seconds(ids.size, mlp, dtype, mesh, 10 * size.calls)
    bare_flops = 2 * ids.size * math.prod(mlp) / bare_seconds
    note = f"{flops / bare_flops:.0%} of a bare product's {bare_flops / 1e12:.3g} TFLOP/s"
    return Outcome(verdict="measured", figure=ids.size / seconds, unit="tokens/s", note=note)


def _time_decoding(size: Size, dtype: str, mesh: Mesh) -> Outcome:
    model = init(size.config.build, mesh=mesh, dtype=dtype, param_dtype=dtype)
    prompt = np.random.default_rng(0).integers(0, size.vocabulary, (1, _PROMPT_LENGTH))
    decode = partial(generate, model, prompt, max_new_tokens=_NEW_TOKENS, eos_token_id=[])
    seconds = _seconds(decode, calls=1) / _NEW_TOKENS

    # A token reads every weight once. So does one row's product with a matrix as large as the model.
    matrix = _count_weights(model) // size.width // 128 * 128, size.width
    bare_seconds = _product_seconds(1, matrix, dtype, mesh, 10 * size.calls)
    bandwidth = math.prod(matrix) * jnp.dtype(dtype).itemsize / bare_seconds
    note = f"{bare_seconds / seconds:.0%} of a bare product's {bandwidth / 1e9:,.0f} GB/s"
    return Outcome(verdict="measured", figure=1 / seconds, unit="tokens/s", note=note)


def _product_seconds(rows: int, shape: tuple[int, int], dtype: str, mesh: Mesh, calls: int) -> float:
    """The time of one product of `rows` rows, sharded over the devices, with a weight of `shape`."""
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    whole = NamedSharding(mesh, PartitionSpec())

    @partial(jax.jit, out_shardings=(by_rows, whole))
    def operands(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Random ones: a GPU draws less power on zeros, and so runs faster."""
        return jax.random.normal(key, (rows, shape[1]), dtype), jax.random.normal(key, shape, dtype)

    x, weight = operands(jax.random.key(0))
    product = jax.jit(matmul)
    return _seconds(lambda: product(x, weight), calls)


def _seconds(call: Callable[[], object], calls: int) -> float:
    """The median for one call, once compiled. Within a round the host runs ahead, as it does in real use."""
    jax.block_until_ready(call())
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def _count_weights(model: nnx.Module) -> int:
    return sum(weight.size for weight in jax.tree.leaves(nnx.state(model, nnx.Param)))
