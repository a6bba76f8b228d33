"""A loss function's metrics, its frozen modules, and the view without adapters."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning, nn
from tests.helpers import (
    TINY_LLAMA,
    arrays,
    assert_close,
    assert_same_bits,
    compilations,
    logged,
    mesh,
    random_ids,
    share,
    tiny,
    with_random_adapters,
)
from tests.meshes import CONFIGS
from tests.small_run import DATA, Small, squared_error, trainer

BATCH = {name: values[:12].astype(np.float32) for name, values in DATA.items()}
IDS = random_ids((4, 7), 61)
SGD = optax.sgd(0.1)


def with_metrics(model, batch):
    """Each row has another weight, so a mean of the microbatches' means would be wrong."""
    positive = batch["x"] > 0
    return *squared_error(model, batch), {"mean_positive": ((batch["x"] * positive).sum(), positive.sum())}


def imitation(model, batch, teacher):
    wanted = teacher.mlp(batch["x"])
    return jnp.square(model.mlp(batch["x"]) - wanted).sum(), wanted.size, {"teacher": (wanted.sum(), 1)}


def small(shape="1x1", seed=0):
    return jaxmp.init(Small, mesh=mesh(shape), seed=seed)


@pytest.mark.parametrize(("shape", "microbatches"), [("1x1", 1), ("2x2", 3)])
def test_a_metric_is_exact_over_microbatches_and_shards(shape, microbatches):
    metrics = jaxmp.train_step(small(shape), SGD, with_metrics, microbatches=microbatches)(BATCH)
    assert_close(metrics["mean_positive"], BATCH["x"][BATCH["x"] > 0].mean(), 1e-6)


def test_metrics_are_logged_and_evaluated_exactly(tmp_path, capsys):
    trainer(tmp_path, loss_fn=with_metrics, steps=1, batch_size=27, eval_data=DATA, eval_batch_size=10).fit()
    (row,) = logged(tmp_path)
    assert_close([row["mean_positive"], row["eval_mean_positive"]], [DATA["x"][DATA["x"] > 0].mean()] * 2, 1e-6)
    assert f", mean_positive {row['mean_positive']:.4g}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"accuracy": 0.5}, r"'accuracy' must be two scalars, \(sum, weight\)"),
        ({"accuracy": (np.ones(3), 3)}, "must be two scalars"),
        ({"loss": (1, 1)}, "cannot call a metric 'loss'"),
        ({"eval_x": (1, 1)}, "cannot call a metric 'eval_x'"),
        (0.5, "must be a dict of metrics"),
    ],
)
def test_a_malformed_metric_is_refused(metrics, message):
    with pytest.raises(JaxmpError, match=message):
        jaxmp.train_step(small(), SGD, lambda model, batch: (*squared_error(model, batch), metrics))(BATCH)


def test_a_frozen_module_is_a_sharded_argument_without_dropout_and_is_never_updated():
    teacher = small(seed=1)
    wanted, before = teacher.mlp(BATCH["x"]).sum(), arrays(teacher)
    teacher.train()
    with warnings.catch_warnings(action="error"):
        step = jaxmp.train_step(small("2x4"), SGD, imitation, frozen={"teacher": teacher}, microbatches=2)
        rows = [step(BATCH) for _ in range(3)]
    assert_close([2 * row["teacher"] for row in rows], [wanted] * 3)
    assert share(teacher.mlp.up.weight[...]) == 1 / 4
    assert_same_bits(arrays(teacher), before)

    # New values, as of a moving average, reach the same program.
    teacher.mlp.down.weight[...] = jax.device_put(
        0 * before["params.mlp.down.weight"], teacher.mlp.down.weight.sharding
    )
    with compilations() as compiled:
        assert float(step(BATCH)["teacher"]) == 0
    assert not compiled


def test_a_clone_keeps_its_weights_and_the_model_itself_is_refused():
    model = small()
    before, clone = arrays(model), nnx.clone(model)
    step = jaxmp.train_step(model, SGD, imitation, frozen={"teacher": clone})
    step(BATCH), step(BATCH)
    assert_same_bits(arrays(clone), before)
    assert not np.array_equal(model.mlp.up.weight[...], clone.mlp.up.weight[...])
    with pytest.raises(JaxmpError, match=r"holds the very weight mlp\..*nnx\.clone"):
        jaxmp.train_step(model, SGD, imitation, frozen={"teacher": model})


@pytest.mark.parametrize(
    ("loss_fn", "frozen", "message"),
    [
        (imitation, lambda module: module, "must be a dict of modules"),
        (imitation, lambda module: {"teacher": 1}, "must be an nnx.Module"),
        (imitation, lambda module: {"ref": module}, r"loss_fn\(model, batch, ref\)"),
        (None, lambda module: {"ref": module}, "give a loss function that takes it"),
    ],
)
def test_a_wrong_frozen_is_refused(loss_fn, frozen, message):
    with pytest.raises(JaxmpError, match=message):
        jaxmp.train_step(small(), SGD, loss_fn, frozen=frozen(small()))


def test_a_run_resumes_only_with_the_same_frozen_weights(tmp_path):
    def fit(steps, seed):
        options = {"loss_fn": imitation, "frozen": {"teacher": small(seed=seed)}, "eval_data": BATCH}
        return trainer(tmp_path, steps=steps, **options).fit()

    fit(2, seed=1)
    with pytest.raises(JaxmpError, match="a different frozen model 'teacher'"):
        fit(3, seed=2)
    assert fit(3, seed=1)["step"] == 3
    assert json.loads((tmp_path / "checkpoints/3/jaxmp.json").read_text())["options"].get("frozen") is None


def test_a_model_that_the_loss_closes_over_gets_a_warning_and_the_loss_is_traced_once():
    teacher, traces = small(seed=1), []

    def loss_fn(model, batch):
        traces.append(1)
        return imitation(model, batch, teacher)

    with pytest.warns(JaxmpWarning, match=r"closes over .* baked into the program.*frozen="):
        jaxmp.train_step(small(), SGD, loss_fn)(BATCH)
    assert len(traces) == 1

    costs = jnp.ones((1, 4))
    with warnings.catch_warnings(action="error"):
        jaxmp.train_step(small(), SGD, lambda model, batch: ((model.mlp(batch["x"]) * costs).sum(), 1))(BATCH)


class Wrapper(nnx.Module):
    def __init__(self, policy, ref):
        self.policy, self.ref = policy, ref


def test_a_reference_in_a_wrapper_gets_a_warning_for_each_trap():
    def step(ref_dropout, **options):
        model = Wrapper(jaxmp.add_lora(tiny(TINY_LLAMA), 2), tiny(TINY_LLAMA.replace(dropout=ref_dropout)))
        return jaxmp.train_step(model, SGD, lambda model, batch: jaxmp.lm_loss(model.policy, batch), **options)

    with pytest.warns(JaxmpWarning, match=r"All weights of ref are trained, although .* has adapters.*frozen="):
        step(0.0)
    with pytest.warns(JaxmpWarning, match=r"ref is not trained, but its dropout runs.*frozen="):
        step(0.1, trainable=nnx.PathContains("lora"))
    with warnings.catch_warnings(action="error"):
        step(0.0, trainable=nnx.PathContains("lora"))

    listed = Wrapper(nnx.List([jaxmp.add_lora(tiny(TINY_LLAMA), 2), tiny(TINY_LLAMA)]), None)
    with pytest.warns(JaxmpWarning, match=r"All weights of policy\.1 are trained"):
        jaxmp.train_step(listed, SGD, squared_error)


def test_without_adapters_is_the_base_and_shares_its_weights():
    base = tiny(TINY_LLAMA)
    model = with_random_adapters(jaxmp.add_lora(jaxmp.add_prefix(tiny(TINY_LLAMA), 2), 2, targets="all"))
    view = jaxmp.without_adapters(model)
    assert view.layers.block.mlp.up.weight is model.layers.block.mlp.up.weight
    assert_same_bits(arrays(view), arrays(base))
    assert_close(view(IDS).logits, base(IDS).logits, 0)
    assert model.layers.block.mlp.up.lora is not None and model.layers.block.attention.prefix is not None

    with pytest.raises(JaxmpError, match="has no adapters"):
        jaxmp.without_adapters(base)
    with pytest.warns(JaxmpWarning, match=r"shares embedding\.weight, which train too"):
        jaxmp.without_adapters(jaxmp.add_lora(base, 2, modules_to_save="embedding"))


@pytest.mark.slow
def test_second_models_stay_out_of_the_experts_load_and_the_balance_loss():
    def loss_fn(model, batch, ref):
        others = [jaxmp.lm_loss(each, batch)[0] for each in (ref, jaxmp.without_adapters(model))]
        return *jaxmp.lm_loss(model, batch), {"gap": (others[0] - others[1], 1)}

    def adapted():
        return with_random_adapters(jaxmp.add_lora(tiny(CONFIGS["sparse"].replace(num_layers=2)), 2))

    batch, model = {"input_ids": IDS, "labels": IDS}, adapted()
    found = jaxmp.train_step(model, SGD, loss_fn, frozen={"ref": jaxmp.without_adapters(model)})(batch)
    assert found.pop("gap") == 0
    jax.tree.map(assert_close, found, jaxmp.train_step(adapted(), SGD)(batch))


def test_check_gives_each_side_its_own_frozen_modules():
    def by_mesh(model, batch, teacher):
        total, weight, _ = imitation(model, batch, teacher)
        return total * nn.mesh_of(teacher).size, weight

    options = {"mesh": mesh("1x2"), "frozen": {"teacher": small(seed=1)}, "steps": 1}
    assert jaxmp.check(Small, imitation, BATCH, **options).ok
    assert not jaxmp.check(Small, by_mesh, BATCH, **options).ok


def test_a_plan_counts_the_frozen_weights():
    options = {"batch": BATCH, "gpus": "1xH100", "mesh": {}, "compiler": "cpu"}
    alone = jaxmp.plan(Small, loss_fn=with_metrics, **options)
    taught = jaxmp.plan(Small, loss_fn=imitation, frozen={"teacher": Small}, **options)
    assert taught.memory["weights"] == 2 * alone.memory["weights"]


def test_changing_shapes_get_one_warning():
    step = jaxmp.train_step(small(), SGD, squared_error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counts = []
        for rows in (1, 2, 3, 4, 1, 5, 6):
            step({name: values[:rows] for name, values in BATCH.items()})
            counts.append(sum("Pad the batches to a few lengths" in str(each.message) for each in caught))
    assert counts == [0, 0, 0, 0, 0, 1, 1]
