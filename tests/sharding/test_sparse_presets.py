"""XLA's GPU compiler must not rewrite the one-hot sums of the router and the loss as gathers.

Such a gather all-gathers its indices. In JAX 0.12.1 it also aborts the compiler, but only for a full-size model.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmp
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.target import has_gpu_compiler, read_target
from jaxmp.kernels.array_ops import make_one_hot

pytestmark = pytest.mark.skipif(not has_gpu_compiler(), reason="the GPU compiler is not installed")


def test_a_one_hot_sum_over_a_sharded_batch_needs_no_collective():
    def select_scores(scores, indices):
        return jnp.where(make_one_hot(indices, 64), scores[..., None, :], 0).sum(-1)

    target = read_target("8xH100", "gpu")
    mesh = jaxmp.make_mesh(data=8, devices=target.devices())
    by_batch = jax.NamedSharding(mesh, jax.P("data"))
    scores = jax.ShapeDtypeStruct((32, 16, 64), np.float32, sharding=by_batch)
    indices = jax.ShapeDtypeStruct((32, 16, 8), np.int32, sharding=by_batch)
    assert not collectives_of(jax.jit(select_scores).lower(scores, indices).compile(target.compiler_options), mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("qwen3-30b-a3b", {"gpus": "8xH200", "batch_size": 32, "mesh": {"expert": 8}, "remat": True}),
        ("glm-4.5-air", {"gpus": "64xH100", "batch_size": 64, "mesh": {"data": 8, "expert": 8}, "fsdp": True}),
    ],
    ids=["qwen3-30b-a3b", "glm-4.5-air"],
)
def test_a_full_size_preset_compiles_without_all_gathering_indices(preset, options):
    config = jaxmp.models.preset(preset)
    plan = jaxmp.plan(config, seq_length=4096, dtype="bfloat16", runner="scanned", compiler="gpu", **options)
    assert any(collective.kind == "all-to-all" for collective in plan.collectives)
    assert not [each for each in plan.collectives if (each.kind, each.dtype) == ("all-gather", "s32")]
