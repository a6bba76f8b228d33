"""Meshes, placement, and models of a user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, nn
from jaxmp.sharding.placement import Placement
from tests.helpers import (
    TINY_GLM,
    TINY_LLAMA,
    TINY_T5,
    arrays,
    assert_close,
    assert_same_bits,
    mean_loss,
    mesh,
    random_ids,
    share,
    tiny,
)
from tests.marks import first_is_quick


class Own(nnx.Module):
    """A user's model: our layers, a stock one, and a parameter with an axis of its own."""

    def __init__(self, rngs, axis="experts"):
        self.embedding = nn.Embedding(1002, 24, rngs=rngs)
        self.stock = nnx.Linear(24, 24, rngs=rngs)
        self.mix = nn.param({axis: 12, "embed": 24}, nnx.initializers.normal(0.5), rngs=rngs)
        self.axis = axis

    def __call__(self, input_ids):
        x, mix = self.stock(self.embedding(input_ids)), nn.read(self, self.mix)
        gates = jax.nn.softmax(nn.constrain(self, x @ mix.T, ("batch", "seq", self.axis)))
        return self.embedding.attend(x + gates @ mix)


def own(shape, **options):
    return jaxmp.init(Own, mesh=mesh(shape), rules={"experts": "model"}, **options)


def test_make_mesh():
    mesh("2x4")
    assert dict(jaxmp.make_mesh(data=2, model=-1).shape) == {"data": 2, "model": 4}
    assert dict(jaxmp.make_mesh(data=-1).shape) == {"data": 8, "model": 1}
    assert jaxmp.make_mesh(2, 3).devices.tolist() == [jax.devices()[:3], jax.devices()[3:6]]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, 4), "needs 16 devices, but there are 8.*JAX_NUM_CPU_DEVICES=16"),
        ((-1, 3), "8 devices do not divide by 3. Write 2"),
        ((-1, -1), "Only one"),
        ((0, 2), "data size.*not 0"),
        ((2, 1.5), "model size.*not 1.5"),
    ],
)
def test_an_impossible_mesh(sizes, message):
    mesh("1x8")
    with pytest.raises(JaxmpError, match=message):
        jaxmp.make_mesh(*sizes)


def test_a_mesh_from_jax_itself():
    mesh("2x4")
    model = jaxmp.shard(own("1x1"), jax.make_mesh((4, 2), ("model", "data")))
    assert share(model.mix[...]) == 1 / 4
    with pytest.raises(JaxmpError, match="axes 'data' and 'model'"):
        jaxmp.shard(model, jax.make_mesh((8,), ("x",)))


@pytest.mark.parametrize(
    ("shape", "axes", "over_data", "spec"),
    [
        ((8, 16, 64), ("heads", "head_dim", "embed"), False, ("model",)),
        ((9, 16, 64), ("heads", "head_dim", "embed"), False, (None, None, "model")),
        ((8, 16, 64), ("heads", "head_dim", "embed"), True, (("model", "data"),)),
        ((8, 9, 3), ("layers", "mlp", "embed"), True, ()),
        ((64,), ("embed",), False, ()),
        ((64,), ("mlp",), True, (("model", "data"),)),
    ],
)
def test_storage_is_always_even(shape, axes, over_data, spec):
    assert Placement(mesh("2x4")).storage(shape, axes, over_data=over_data).spec == jax.P(*spec)


@pytest.mark.parametrize(("config", "shape"), first_is_quick((TINY_LLAMA, "2x3"), (TINY_GLM, "1x8")))
def test_initial_weights_do_not_depend_on_the_mesh(config, shape):
    model = jaxmp.init(config.build, mesh=mesh(shape), fsdp=True)
    assert_same_bits(arrays(model, ""), arrays(tiny(config), ""))
    assert share(model.embedding.weight[...]) == share(model.layers.block.mlp.up.weight[...]) == 1 / mesh(shape).size


def test_initial_weights_follow_the_original_and_the_seed():
    weights = arrays(tiny(TINY_GLM))
    assert weights["params.embedding.weight"].std() == pytest.approx(0.02, rel=0.03)
    assert weights["params.layers.1.mlp.down.weight"].std() == pytest.approx(0.01, rel=0.03)
    assert not np.array_equal(weights["params.layers.0.mlp.up.weight"], weights["params.layers.1.mlp.up.weight"])
    mixes = [own("1x1", seed=seed).mix[...].tobytes() for seed in (0, 1, 2**32)]
    assert len(set(mixes)) == 3


def test_layer_norms_are_never_split():
    block = tiny(TINY_GLM, "2x4").layers.block
    assert share(block.attention_norm.weight[...]) == share(block.attention.output.bias[...]) == 1
    assert share(block.attention.query.weight[...]) == share(block.mlp.up.bias[...]) == 1 / 4


@pytest.mark.parametrize(
    ("config", "shape"),
    first_is_quick(
        (TINY_LLAMA, "1x8"), (TINY_GLM, "1x8"), (TINY_LLAMA, "2x4"), (TINY_LLAMA, "1x7"), (TINY_LLAMA, "8x1")
    ),
)
def test_any_count_runs_on_any_mesh(config, shape):
    """12 heads, 2 key/value heads, an odd vocabulary and a batch of 3."""
    ids = random_ids((3, 7))
    single, split = (tiny(config, s)(ids, output_hidden_states=True) for s in ("1x1", shape))
    assert split.logits.shape == (3, 7, config.vocab_size)
    assert len(split.hidden_states) == config.num_layers + 1
    jax.tree.map(assert_close, single, split)


def test_twelve_heads_on_eight_devices():
    ids = random_ids((2, 9))
    model = tiny(TINY_T5, "1x8")
    assert_close(model(ids, decoder_input_ids=ids).logits, tiny(TINY_T5)(ids, decoder_input_ids=ids).logits)
    assert share(model.decoder.layers.block.cross_attention.query.weight[...]) == 1 / 8


def test_t5_position_bias_is_split_with_the_heads():
    bias = tiny(TINY_T5, "2x4").encoder.position_bias[...]
    assert bias.addressable_shards[0].data.shape == (32, 3)


@pytest.mark.slow
def test_uneven_values_can_leave_a_users_jit_and_a_bare_grad():
    ids = random_ids((3, 8))
    single, split = tiny(TINY_GLM), tiny(TINY_GLM, "1x8")
    assert_close(nnx.jit(lambda model: model(ids).logits)(split), single(ids).logits)
    batch = {"input_ids": ids, "labels": ids}
    eager = nnx.grad(mean_loss)(own("1x8"), batch), nnx.grad(mean_loss)(split, batch)
    compiled = [nnx.jit(nnx.grad(mean_loss))(model, batch) for model in (own("1x1"), single)]
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-6), list(eager), compiled)


def test_a_custom_models_loss_is_the_same_on_two_devices():
    """With a loop of the user's own, which moves to another mesh half way."""
    batch = {"input_ids": random_ids((4, 8), 1002), "labels": random_ids((4, 8), 1002)}

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(mean_loss)(model, batch)
        optimizer.update(model, gradients)
        return loss

    def curve(first, second):
        model = own(first)
        optimizer = nnx.Optimizer(model, optax.adam(3e-2), wrt=nnx.Param)
        losses = [float(step(model, optimizer)) for _ in range(5)]
        jaxmp.shard(model, mesh(second))
        jaxmp.shard(optimizer, mesh(second), rules={"experts": "model"})
        assert share(optimizer.opt_state[0].mu["mix"][...]) == share(model.mix[...]) == 1 / mesh(second).shape["model"]
        assert share(model.stock.kernel[...]) == 1
        return losses + [float(step(model, optimizer)) for _ in range(5)]

    single = curve("1x1", "1x1")
    assert single[-1] < single[0] - 2
    assert_close(curve("1x2", "1x8"), single)


def test_a_users_loop_gets_fresh_dropout_masks():
    model, ids = tiny(TINY_GLM, "2x4"), random_ids((2, 6))
    model.train()
    forward = nnx.jit(lambda model: model(ids).logits)
    first, second, third = forward(model), forward(model), model(ids).logits
    assert min(np.abs(first - second).max(), np.abs(second - third).max()) > 0.01
    single = tiny(TINY_GLM)
    single.train()
    for logits in (first, second, third):
        assert_close(single(ids).logits, logits)


def test_the_compute_dtype_reaches_stock_layers():
    model = own("1x1", dtype=jnp.bfloat16)
    assert model.stock(jnp.ones((1, 24))).dtype == model.embedding(np.array([[1]])).dtype == jnp.bfloat16
    assert model.stock.kernel.dtype == jnp.float32
    assert own("1x1", param_dtype="bfloat16").stock.kernel.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda rngs: Own(rngs, "haeds"), {}, "Unknown logical axis 'haeds'. Did you mean 'heads'"),
        (lambda rngs: Own(rngs, "channels"), {}, 'rules={"channels": "model"}'),
        (Own, {"rules": {"experts": "tensor"}}, "Unknown mesh axis 'tensor'"),
        (TINY_GLM.build, {"rules": {"head": None}}, "Did you mean 'heads'"),
        (TINY_GLM.build, {"dtype": "int8"}, "Unknown dtype 'int8'"),
        (TINY_GLM.build, {"remat": "all"}, "Unknown remat setting"),
        (TINY_GLM.replace(num_heads=5).build, {}, "48 cannot be cut into 5 heads"),
        (TINY_LLAMA.replace(num_kv_heads=5).build, {}, "multiple of num_kv_heads"),
        (TINY_GLM, {}, "build must be a function"),
        (lambda rngs: 3, {}, "must return an nnx.Module"),
    ],
)
def test_mistakes_in_init(build, options, message):
    with pytest.raises(JaxmpError, match=message):
        jaxmp.init(build, **options)


def test_a_misspelt_activation_axis_fails_even_on_one_device():
    with pytest.raises(JaxmpError, match="Did you mean 'batch'"):
        nn.constrain(own("1x1"), jnp.ones((2, 3)), ("bacth", None))
    with pytest.raises(JaxmpError, match="one name, or None, per dimension"):
        nn.constrain(own("1x1"), jnp.ones((2, 3)), ("batch",))


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("glm-10b-chinese", 9.88),
        ("llama-7b", 6.74),
        ("llama-3.1-8b", 8.03),
        ("llama-2-70b", 68.98),
        ("chatglm2-6b", 6.24),
        ("t5-11b", 11.31),
    ],
)
def test_presets_have_the_released_sizes(name, billions):
    shapes = jax.eval_shape(lambda: nnx.state(jaxmp.models.preset(name).build(nnx.Rngs(0)), nnx.Param))
    assert sum(x.size for x in jax.tree.leaves(shapes)) / 1e9 == pytest.approx(billions, abs=0.005)


def test_mistakes_in_a_config():
    with pytest.raises(JaxmpError, match="Did you mean 'llama-7b'"):
        jaxmp.models.preset("llama7b")
    with pytest.raises(JaxmpError, match="Did you mean 'num_heads'"):
        jaxmp.models.preset("llama-7b", num_head=3)
    with pytest.raises(JaxmpError, match="num_layers must be a whole number"):
        jaxmp.models.preset("llama-7b", num_layers="3")
