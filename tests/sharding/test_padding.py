"""Weights of which no dimension divides are stored with padding, and nothing else can tell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp.analysis.counting import CountedWorkload
from jaxmp.analysis.options import Options
from tests.helpers import arrays, assert_close, assert_same_bits, mean_loss, mesh, stored, tiny
from tests.meshes import BATCH, IDS, LLAMA, adam, held, on


@pytest.mark.parametrize("name", ["llama-2-7b", "llama-3.1-8b"])
def test_a_device_holds_its_share_at_any_count(name):
    work = CountedWorkload.language_modelling(jaxmp.models.preset(name).build, 8, 64)
    whole = work.state_bytes(Options())
    for count in (3, 5, 6, 7):
        for options in (Options(model=count), Options(data=count, fsdp=True), Options(context=count, fsdp=True)):
            own = work.state_bytes(options)
            assert own.weights <= 1.15 * whole.weights / count, options
            assert own.optimizer <= 1.15 * whole.optimizer / count, options


def test_the_devices_really_hold_so_little():
    config = LLAMA.replace(hidden_size=128, mlp_size=256, vocab_size=256, num_layers=1, num_heads=8, num_kv_heads=8)
    whole = held(nnx.state(tiny(config)))
    for model in (on("model=7", config), on("data=7", config, fsdp=True)):
        assert held(nnx.state(model)) <= 1.15 * whole / 7
        assert held(adam(model).optimizer_state) <= 1.15 * 2 * whole / 7
        assert jaxmp.explain(model).bytes_per_device == held(nnx.state(model, nnx.Param))
    assert "stored with padding, as 259" in " ".join(str(jaxmp.explain(on("model=7", config))).split())


@pytest.mark.parametrize("sizes", ["model=7", "stage=3,model=2"])
def test_a_checkpoint_has_the_true_tensors(sizes, tmp_path):
    jaxmp.save(on(sizes), tmp_path / "saved")
    assert_same_bits(stored(tmp_path / "saved"), arrays(tiny(LLAMA)))
    loaded = jaxmp.load(tmp_path / "saved", mesh=mesh(sizes))
    assert_same_bits(arrays(jaxmp.shard(nnx.clone(loaded), None)), arrays(tiny(LLAMA)))
    assert held(nnx.state(loaded)) == held(nnx.state(on(sizes)))


@pytest.mark.parametrize("sizes", ["model=7", "stage=3"])
def test_a_variable_reads_and_writes_as_the_true_array(sizes):
    model = on(sizes)
    weight, true = model.layers.block.mlp.up.weight, np.asarray(tiny(LLAMA).layers.block.mlp.up.weight[...])
    assert jax.tree.leaves(weight)[0].size > true.size
    value = weight.get_value()
    assert weight.shape == true.shape and weight.dtype == true.dtype
    for read in (weight[...], np.asarray(value), jnp.asarray(value), value * 1, value.T.T):
        assert (np.asarray(read) == true).all()
    assert (weight[4] == true[4]).all()

    weight[4] = 0.0
    assert not arrays(model)["params.layers.4.mlp.up.weight"].any()
    weight.set_value(jax.device_put(true, weight.get_value().sharding))
    assert_same_bits(arrays(model), arrays(tiny(LLAMA)))


@pytest.mark.slow
def test_gradients_outside_jit_and_a_new_vocabulary():
    def results(sizes):
        model = jaxmp.resize_embeddings(on(sizes, LLAMA.replace(num_layers=1, hidden_size=28, head_dim=8)), 62)
        return (
            arrays(nnx.grad(mean_loss)(model, BATCH)),
            model(IDS).logits,
            jaxmp.generate(model, IDS, max_new_tokens=3).ids,
        )

    jax.tree.map(assert_close, results("model=6"), results("1x1"))
