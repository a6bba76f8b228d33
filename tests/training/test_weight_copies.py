"""The unrolled step reads 16-bit copies of its weights, which the previous update wrote."""

import jax
import numpy as np
import optax
import pytest

import jaxmp
from tests.helpers import TINY_LLAMA, mesh, random_ids

BATCH = dict.fromkeys(("input_ids", "labels"), random_ids((4, 12)))


def own_loss(model, batch):
    """A user's loss gets no copies."""
    return jaxmp.lm_loss(model, batch)


def start_training(shape, loss_fn, tied=False, **options):
    config = TINY_LLAMA.replace(tie_embeddings=tied)
    model = jaxmp.init(config.build, mesh=mesh(shape), dtype="bfloat16", **options)
    return model, jaxmp.train_step(model, optax.adamw(1e-2), loss_fn, runner="unrolled")


def count_copies(step):
    return len(jax.tree.leaves(step.lower(BATCH).args_info[0][-1]))


@pytest.mark.parametrize(
    ("shape", "options"), [("1x1", {"tied": True}), pytest.param("2x3", {"fsdp": True}, marks=pytest.mark.slow)]
)
def test_the_copies_follow_updates_edits_and_restores(shape, options, tmp_path):
    def train(loss_fn, copy_count):
        model, step = start_training(shape, loss_fn, **options)
        assert count_copies(step) == copy_count
        losses = [step(BATCH)["loss"] for _ in range(2)]
        step.save(tmp_path / str(copy_count))
        weight = model.layers.block.mlp.down.weight
        weight.set_value(jax.tree.map(lambda x: x * -20, weight.get_value()))
        losses.append(step(BATCH)["loss"])
        step.restore(tmp_path / str(copy_count))
        losses.append(step(BATCH)["loss"])
        assert weight.dtype == np.float32
        return np.array(losses)

    expected = train(own_loss, 0)
    assert abs(expected[2] - expected[3]) > 0.1
    np.testing.assert_allclose(train(None, 8), expected, atol=0.01)  # seven matrices, and the output table


def test_compiling_ahead_compiles_the_program_that_the_call_uses(caplog):
    _, step = start_training("1x1", None)
    with jax.log_compiles():
        step.lower(BATCH).compile()
        step(BATCH)
        step(BATCH)
    assert sum("Finished XLA compilation of jit(_step)" in message for message in caplog.messages) == 1
