import functools
from functools import partial
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning, nn
from jaxmp.checkpoint.weights import tensors_of
from jaxmp.nn.dropout import reseed
from jaxmp.training import state_cache
from tests.helpers import (
    TINY_GLM,
    TINY_LLAMA,
    TINY_T5,
    arrays,
    assert_close,
    assert_same_bits,
    compilations,
    load_case,
    mean_loss,
    mesh,
    random_ids,
    share,
    tiny,
)
from tests.marks import slow

MODELS = {
    "loaded": lambda shape, **options: load_case("glm-mp4", shape, **options),
    "init": lambda shape, **options: jaxmp.init(
        TINY_LLAMA.replace(dropout=0.1, attention_dropout=0.1).build, mesh=mesh(shape), **options
    ),
    "t5": lambda shape: tiny(TINY_T5, shape),
}


def batch(seed=0, rows=6):
    """Its rows have unequal numbers of labels."""
    ids = random_ids((rows, 12), seed=seed)
    return {"input_ids": ids, "labels": np.where(np.arange(12) > 2 * np.arange(rows)[:, None] - 1, ids, -100)}


@functools.cache
def curve(name, shape, microbatches=1, shard_optimizer=False, offload=False, **options):
    model = MODELS[name](shape, **options)
    step = jaxmp.train_step(
        model, optax.adamw(1e-3), microbatches=microbatches, shard_optimizer=shard_optimizer, offload=offload
    )
    with compilations() as compiled:
        losses = [step(batch(number % 4))["loss"] for number in range(20)]
    assert len(compiled) == 1
    return np.array(losses)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("loaded", "2x4"),
        *(slow("loaded", shape) for shape in ("1x8", "1x5", "8x1")),
        *(slow("init", shape) for shape in ("1x8", "2x3")),
        slow("t5", "1x8"),
    ],
)
def test_the_loss_curve_with_dropout_is_the_same_on_every_mesh(name, shape):
    single = curve(name, "1x1")
    assert single[-4:].mean() < single[:4].mean() - 0.5
    assert_close(curve(name, shape), single, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"microbatches": 3},
        slow({"shard_optimizer": True}),
        slow({"fsdp": True}),
        slow({"offload": True}),
        slow({"sequence_parallel": True}),
        *(slow({"remat": value}) for value in ("mlp", "projections", True)),
        slow({"microbatches": 2, "shard_optimizer": True, "offload": True, "remat": "mlp", "sequence_parallel": True}),
        slow({"microbatches": 3, "fsdp": True, "offload": True, "remat": True, "sequence_parallel": True}),
    ],
    ids=str,
)
def test_memory_options_leave_the_curve_alone(options):
    assert_close(curve("loaded", "2x3", **options), curve("loaded", "1x1"), atol=1e-3)


@pytest.mark.slow
def test_bfloat16_follows_float32():
    single, split = (curve("loaded", shape, dtype="bfloat16") for shape in ("1x1", "2x4"))
    assert 1e-4 < np.abs(single - curve("loaded", "1x1")).max() < 0.05
    assert_close(split, single, atol=0.05)


@pytest.mark.slow
def test_every_option_at_once_with_heads_and_a_sequence_that_do_not_divide():
    options = {"fsdp": True, "remat": "projections", "sequence_parallel": True}
    assert_close(curve("init", "1x8", 2, True, True, **options), curve("init", "1x1"), atol=1e-3)


@pytest.mark.slow
def test_float16_follows_float32_and_loses_no_step():
    single = curve("loaded", "1x1", dtype="float16")
    assert 1e-5 < np.abs(single - curve("loaded", "1x1")).max() < 0.01
    split = curve("loaded", "2x2", 3, True, True, dtype="float16", remat=True, sequence_parallel=True)
    assert_close(split, curve("loaded", "1x1"), atol=0.01)


class Scaled(nnx.Module):
    def __init__(self, rngs):
        self.linear = nn.Linear({"embed": 3}, {"classes": 1}, bias=False, rngs=rngs)


def test_the_loss_scale_saves_small_gradients_and_backs_off_from_large_ones(tmp_path):
    def loss_fn(model, size):
        return model.linear(jnp.ones((1, 3))).astype(jnp.float32).sum() * size, 1

    step = jaxmp.train_step(jaxmp.init(Scaled, dtype="float16"), optax.sgd(0.0), loss_fn)

    def take(size):
        metrics = step(np.float32(size))
        return float(metrics["grad_norm"]) / 3**0.5, float(metrics["loss_scale"]), bool(metrics["skipped"])

    assert take(2.0**-30) == (pytest.approx(2.0**-30), 2**15, False)  # unscaled, float16 would round it to 0
    assert take(100) == (pytest.approx(100), 512, False)  # 100 x 1024 is past float16's 65,504
    with pytest.warns(JaxmpWarning, match="Step 3 was skipped"):
        assert take(np.nan)[1:] == (512, True) and step.skipped == 1
    assert [take(1)[1] for _ in range(1000)][-2:] == [512, 1024]
    step.save(tmp_path / "out")
    step = jaxmp.train_step(jaxmp.init(Scaled, dtype="float16"), optax.sgd(0.0), loss_fn)
    step.restore(tmp_path / "out")
    assert take(1)[1] == 1024 and step.skipped == 1


@pytest.mark.parametrize(
    "optimizer", [optax.adafactor(1e-2, min_dim_size_to_factor=2), optax.lamb(1e-2)], ids=["adafactor", "lamb"]
)
def test_offloaded_state_stays_on_the_host_with_any_optimiser(optimizer, tmp_path):
    def trained(**options):
        model = jaxmp.init(Regressor, mesh=mesh("2x1"))
        step = jaxmp.train_step(model, optax.chain(optax.clip_by_global_norm(0.1), optimizer), squared_error, **options)
        for _ in range(3):
            step(POINTS)
        return step

    step = trained(offload=True)
    step.save(tmp_path / "out")
    step.restore(tmp_path / "out")
    assert {x.sharding.memory_kind for x in jax.tree.leaves(step.optimizer_state) if x.ndim} == {"pinned_host"}
    assert {x.sharding.memory_kind for x in jax.tree.leaves(nnx.state(step.model))} == {"device"}
    plain = trained()
    assert_close(step(POINTS)["loss"], plain(POINTS)["loss"], atol=1e-6)
    jax.tree.map(partial(assert_close, atol=1e-6), arrays(step.model), arrays(plain.model))


def test_stock_dropout_follows_the_example_through_microbatches():
    def loss_fn(model, batch):
        return jnp.square(model.linear(model.dropout(batch[0])) - batch[1]).sum(), len(batch[0])

    def losses(shape, microbatches):
        model = jaxmp.init(Regressor, mesh=mesh(shape))
        step = jaxmp.train_step(model, optax.sgd(1e-4), loss_fn, microbatches=microbatches)
        values = [float(step(POINTS)["loss"]) for _ in range(3)]
        assert type(model.dropout) is nnx.Dropout
        return values

    assert losses("2x1", 4) == pytest.approx(losses("1x1", 1), rel=1e-5)


@pytest.mark.slow
def test_frozen_weights_may_stay_in_16_bits():
    model = load_case("glm-hf", "2x2", param_dtype="bfloat16")
    before = arrays(model)
    step = jaxmp.train_step(model, optax.adam(1e-5), trainable=nnx.PathContains("mlp"))
    step(batch())
    for path, value in arrays(model).items():
        assert value.dtype == (np.float32 if ".mlp." in path else jnp.bfloat16)
        assert (value != before[path]).mean() > 0.9 if ".mlp." in path else np.array_equal(value, before[path])


def test_dropout_is_on_in_the_step_only_and_follows_the_seed_and_step():
    model, data = tiny(TINY_GLM), batch()
    step = jaxmp.train_step(model, optax.sgd(0.0))
    first, second = float(step(data)["loss"]), float(step(data)["loss"])
    step.count = 0
    assert float(step(data)["loss"]) == first
    step.count, step.seed = 0, 1
    without = nnx.jit(mean_loss)
    assert len({first, second, float(step(data)["loss"]), float(without(model, data))}) == 4
    assert without(model, data) == without(model, data)


def masks(step=0, first=0, stride=1, rows=8, shape="1x1"):
    """[2 layers, rows, 4096] booleans."""

    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.dropout = nn.Dropout(0.25, rngs=rngs)

        def __call__(self, x):
            return nn.constrain(self, self.dropout(jnp.ones_like(x)), ("batch", "heads", None))

    @nnx.jit
    def draw(stack):
        stack.train()
        reseed(stack, jnp.zeros(2, jnp.uint32), jnp.uint32(step), first, stride)
        states = []
        last = stack(jnp.ones((rows, 64, 64)), states=states)
        return jnp.stack([states[1], last])

    values = np.asarray(draw(jaxmp.init(lambda rngs: nn.Stack(Layer, 2, rngs=rngs), mesh=mesh(shape))))
    assert set(np.unique(values)) == {0, np.float32(4 / 3)}
    return values.reshape(2, rows, -1) > 0


def test_dropout_masks_differ_by_example_layer_and_step_but_not_by_mesh_or_microbatch():
    whole = masks()
    assert np.array_equal(masks(shape="4x2"), whole)
    assert np.array_equal(masks(first=1, stride=2, rows=4), whole[:, 1::2])
    every = np.concatenate([whole, masks(step=1)]).reshape(32, -1)
    assert every.mean() == pytest.approx(0.75, abs=0.005)
    # Independent masks of 4096 entries correlate with a deviation of 1/64.
    shifted = [np.roll(every, shift, 1) for shift in (0, 1, 64)]
    assert np.abs(np.corrcoef(np.concatenate(shifted)) - np.eye(96)).max() < 5 / 64


@pytest.mark.parametrize(("shape", "rows"), [("1x1", 5), ("2x3", 5), ("4x2", 1)])
def test_the_fused_loss_equals_optax_on_the_logits(shape, rows):
    model, data = tiny(TINY_LLAMA, shape), batch(rows=rows)

    def plain(model):
        labels = data["labels"][:, 1:]
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 251), 0.1)
        losses = optax.softmax_cross_entropy(model(data["input_ids"]).logits[:, :-1], targets)
        return (losses * (labels >= 0)).sum() / (labels >= 0).sum()

    fused = nnx.jit(nnx.value_and_grad(partial(mean_loss, label_smoothing=0.1)))(model, data)
    jax.tree.map(partial(assert_close, atol=1e-5), fused, nnx.jit(nnx.value_and_grad(plain))(tiny(TINY_LLAMA)))


@functools.cache
def shared_step():
    return jaxmp.train_step(tiny(TINY_LLAMA), optax.sgd(0.1))


def test_a_batch_without_labels_has_loss_zero():
    step = shared_step()
    before = arrays(step.model)
    metrics = step({**batch(), "labels": np.full((6, 12), -100)})
    assert {name: float(value) for name, value in metrics.items()} == dict.fromkeys(metrics, 0)
    assert_same_bits(arrays(step.model), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": np.full((6, 12), 251)}, r"input_ids\[0, 0\] is id 251, but the embedding table has 251 rows"),
        ({"input_ids": np.full((6, 12), 2**32 + 5)}, "is id 4294967301"),
        ({"labels": np.full((6, 12), 300)}, r"labels\[0, 0\] is id 300"),
        ({"labels": np.full((6, 12), 1.0)}, "labels must be integers, not float64"),
        ({"labels": np.ones((6, 11), int)}, r"one per token: \(6, 12\)"),
        ({"labels": None}, 'must be a dict with "labels"'),
        ({"loss_mask": np.ones((6, 12))}, "Set the labels to -100"),
        ({"input_ids": [[1, 2], [3]]}, "differ in length"),
        ({"text": ["hello"]}, "may hold only numbers"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(change, message):
    step = shared_step()
    before, count = arrays(step.model), step.count
    with pytest.raises(JaxmpError, match=message):
        step(batch() | change)
    assert step.count == count
    assert_same_bits(arrays(step.model), before)


def test_lists_and_device_arrays_are_batches_too():
    step = jaxmp.train_step(tiny(TINY_LLAMA), optax.sgd(0.0))
    forms = [
        {name: form(value) for name, value in batch().items()} for form in (np.array, jnp.array, np.ndarray.tolist)
    ]
    with compilations() as compiled:
        assert len({float(step(form)["loss"]) for form in forms}) == 1
    assert len(compiled) == 1


def test_a_bad_id_is_named_under_a_users_loss_too():
    traces = []

    def loss_fn(model, batch):
        traces.append(1)
        return nn.cross_entropy(model(batch["tokens"][:, :-1]).logits, batch["tokens"][:, 1:])

    step, tokens = jaxmp.train_step(tiny(TINY_LLAMA), optax.adam(1e-2), loss_fn), random_ids((2, 6))
    assert step({"tokens": tokens})["loss"] > step({"tokens": tokens})["loss"]
    assert len(traces) == 1
    before = arrays(step.model)
    for bad, message in [(251, "is id 251"), (-1, "is id -1"), (2**32 + 5, "holds 4294967301")]:
        tokens[1, 2] = bad
        with pytest.raises(JaxmpError, match=message):
            step({"tokens": tokens})
    assert_same_bits(arrays(step.model), before)


class Regressor(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def squared_error(model, batch):
    x, y = batch
    return jnp.square(model.linear(model.dropout(model.norm(x))) - y).sum(), len(x)


POINTS = np.arange(24.0).reshape(8, 3), np.ones((8, 1))


def test_stock_layers_train_with_their_state():
    def losses(shape):
        step = jaxmp.train_step(jaxmp.init(Regressor, mesh=mesh(shape)), optax.sgd(0.0), squared_error)
        values = [float(step(POINTS)["loss"]) for _ in range(2)]
        assert_close(step.model.norm.mean[...], 0.75 * POINTS[0].mean(0))
        return values

    single = losses("1x1")
    assert single[0] != single[1]
    assert_close(losses("4x2"), single)


def test_steps_that_are_not_finite_are_skipped_and_then_stop_training():
    step = jaxmp.train_step(jaxmp.init(Regressor), optax.adam(0.1), squared_error)
    before = arrays(step.model, "")
    with pytest.warns(JaxmpWarning, match="Step 1 was skipped"), pytest.raises(JaxmpError, match="20 steps in a row"):
        for _ in range(25):
            assert step((POINTS[0] * np.nan, POINTS[1]))["skipped"]
    assert_same_bits(arrays(step.model, ""), before)
    assert not step(POINTS)["skipped"]


@pytest.mark.slow
def test_a_long_loop_that_never_waits_finishes_with_one_compilation():
    step = jaxmp.train_step(jaxmp.init(Regressor, mesh=mesh("4x2")), optax.adam(0.01), squared_error)
    with compilations() as compiled:
        losses = [step(POINTS)["loss"] for _ in range(500)]
    assert np.mean(losses[-20:]) < 0.05 * np.mean(losses[:20])
    assert len(compiled) == 1


def test_frozen_weights_stay_and_have_no_optimiser_state():
    model = tiny(TINY_LLAMA, "1x2")
    before = arrays(model)
    step = jaxmp.train_step(model, optax.adam(1e-2), trainable=nnx.PathContains("mlp"))
    step(batch())
    changed = {path for path, value in arrays(model).items() if not np.array_equal(value, before[path])}
    assert changed == {path for path in before if ".mlp." in path}
    assert sum(x.size for x in jax.tree.leaves(step.optimizer_state)) == 2 * sum(before[p].size for p in changed) + 1


@pytest.mark.slow
def test_a_new_head_around_a_loaded_model_trains_on_its_mesh():
    class Classifier(nnx.Module):
        def __init__(self, body):
            self.body, self.head = body, nnx.Linear(64, 2, rngs=nnx.Rngs(0))

    def loss_fn(model, batch):
        hidden = model.body(batch["input_ids"]).last_hidden_state
        assert hidden.dtype == jnp.bfloat16
        return nn.cross_entropy(model.head(hidden[:, -1]), batch["input_ids"][:, -1] % 2)

    step = jaxmp.train_step(Classifier(load_case("glm-hf", "2x4", dtype="bfloat16")), optax.adam(1e-2), loss_fn)
    losses = [float(step(batch())["loss"]) for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    assert share(step.model.body.embedding.weight[...]) == 1 / 4


@pytest.mark.slow
def test_a_step_sees_what_the_user_changes_between_steps_and_otherwise_does_not_split_the_model(monkeypatch):
    model = tiny(TINY_GLM.replace(num_layers=1))
    splits = Mock(wraps=state_cache.split_model)
    monkeypatch.setattr(state_cache, "split_model", splits)
    step = jaxmp.train_step(model, optax.sgd(0.0))

    def loss():
        return float(step(batch())["loss"])

    assert loss() != loss()  # by their dropout
    assert splits.called
    splits.reset_mock()
    loss()
    assert not splits.called
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nn.Dropout):
            module.rate = 0.0
    assert loss() == pytest.approx(float(mean_loss(model, batch())), abs=1e-5)
    for weight in jax.tree.leaves(nnx.state(model, nnx.Param), is_leaf=lambda x: isinstance(x, nnx.Param)):
        weight[...] = np.zeros(weight.shape, np.float32)
    assert loss() == pytest.approx(np.log(TINY_GLM.vocab_size))


@pytest.mark.slow
def test_a_step_follows_its_model_to_another_mesh():
    step = jaxmp.train_step(MODELS["loaded"]("1x1"), optax.adamw(1e-3))
    losses = [step(batch(number))["loss"] for number in range(2)]
    jaxmp.shard(step.model, mesh("2x2"))
    losses += [step(batch(number))["loss"] for number in range(2, 4)]
    assert_close([float(loss) for loss in losses], curve("loaded", "1x1")[:4])
    assert share(step.optimizer_state[0].mu["embedding"]["weight"][...]) == 1 / 2


@pytest.mark.slow
def test_a_one_device_checkpoint_continues_on_a_mesh_with_its_optimiser(tmp_path):
    first = jaxmp.train_step(MODELS["loaded"]("1x1"), optax.adamw(1e-3))
    for number in range(3):
        first(batch(number))
    first.save(tmp_path / "out")
    assert_same_bits(arrays(jaxmp.load(tmp_path / "out")), arrays(first.model))

    second = jaxmp.train_step(MODELS["loaded"]("2x4"), optax.adamw(1e-3), shard_optimizer=True, seed=9)
    second.restore(tmp_path / "out")
    assert_same_bits(*({p: t.read() for p, t in tensors_of(s.optimizer_state, "o").items()} for s in (first, second)))
    assert share(second.optimizer_state[0].nu["layers"]["block"]["mlp"]["up"]["weight"][...]) == 1 / 8
    assert_close([float(second(batch(number % 4))["loss"]) for number in range(3, 8)], curve("loaded", "1x1")[3:8])

    other = jaxmp.train_step(MODELS["loaded"]("1x1"), optax.sgd(0.1, momentum=0.9))
    with pytest.raises(JaxmpError, match=r"lacks optimizer\.0\.trace"):
        other.restore(tmp_path / "out")
    assert_same_bits(arrays(other.model), arrays(MODELS["loaded"]("1x1")))


def test_mistakes_in_train_step():
    model, adam = tiny(TINY_LLAMA), optax.adam(1e-3)
    with pytest.raises(JaxmpError, match=r"stored in bfloat16.*allow_16_bit"):
        jaxmp.train_step(load_case("glm-hf", param_dtype="bfloat16"), adam)
    with pytest.raises(JaxmpError, match="must be an Optax one"):
        jaxmp.train_step(model, optax.adam)
    with pytest.raises(JaxmpError, match="No parameter is trainable"):
        jaxmp.train_step(model, adam, trainable=nnx.PathContains("lora"))
    with pytest.raises(JaxmpError, match=r"Use one of \[1, 2, 3, 6\]"):
        jaxmp.train_step(model, adam, microbatches=4)(batch())
    with pytest.raises(JaxmpError, match=r"two scalars, \(summed loss, weight\)"):
        jaxmp.train_step(model, adam, mean_loss)(batch())
    step = jaxmp.train_step(model, adam)
    jaxmp.resize_embeddings(model, 260)
    with pytest.raises(JaxmpError, match=r"Call jaxmp\.train_step again"):
        step(batch())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU devices share threads")
@pytest.mark.parametrize(("shape", "fsdp"), [("2x2", True), ("stage=2,model=2", False)])
def test_too_few_threads_for_cpu_devices_get_a_warning(monkeypatch, shape, fsdp):
    monkeypatch.delenv("PJRT_NPROC")
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    step = jaxmp.train_step(jaxmp.init(TINY_LLAMA.build, mesh=mesh(shape), fsdp=fsdp), optax.sgd(0.1))
    with pytest.warns(UserWarning, match="Set PJRT_NPROC=16"):
        step.lower({"input_ids": np.ones((2, 4), int), "labels": np.ones((2, 4), int)})
