"""With stages and a split sequence, a run is the one-device run, dropout included."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp.cli.main import main
from jaxmp.models import MistralConfig
from tests import cudnn
from tests.helpers import (
    arrays,
    assert_close,
    assert_same_bits,
    logged,
    mesh,
    random_ids,
    run,
    tiny,
    with_random_adapters,
)
from tests.meshes import BATCH, BATCHES, CONFIGS, IDS, LLAMA, MASK, SIZES, adam, curve, on, one_device
from tests.processes import finish, lm_job, start_two

MESHES = ["stage=3", "stage=2,data=2,model=2", "context=8", "context=2,stage=2,model=2"]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        pytest.param(family, sizes, marks=() if (family, sizes) == ("llama", "stage=3") else pytest.mark.slow)
        for family in CONFIGS
        for sizes in MESHES
    ],
)
def test_the_curve_is_one_devices(family, sizes):
    wanted = one_device(family)
    assert_close(curve(adam(on(sizes, CONFIGS[family])), BATCHES[family]), wanted, 1e-3)
    assert wanted[-1, 0] < wanted[0, 0] - 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "of_model", "of_step"),
    [
        ("llama", "stage=2,data=3", {"fsdp": True}, {"microbatches": 2}),  # neither the rows nor the weights divide
        ("llama", "stage=2,context=3", {"rules": {"seq": ("context", "model")}}, {"shard_optimizer": True}),
        ("llama", "model=7", {}, {"microbatches": 2, "offload": True}),
        ("llama", "data=5", {}, {"shard_optimizer": True}),
        ("sparse", "stage=2,expert=2,context=2", {"fsdp": True}, {"microbatches": 4}),
    ],
)
def test_with_the_memory_options(family, sizes, of_model, of_step):
    assert_close(curve(adam(on(sizes, CONFIGS[family], **of_model), **of_step)), one_device(family), 1e-3)


@pytest.mark.slow
def test_more_microbatches_than_can_be_in_flight_take_several_passes():
    batch = {name: np.tile(values, (4, 1)) for name, values in BATCH.items()}
    step = adam(on("stage=2"), microbatches=32)
    assert_close(curve(step, batch, 2), curve(adam(tiny(LLAMA)), batch, 2))
    assert step._program.passes == 2


@pytest.mark.slow
def test_a_run_resumes_on_each_mesh_in_turn(tmp_path):
    step = adam(tiny(LLAMA))
    rows = [curve(step, steps=1)]
    for number, sizes in enumerate([*MESHES, "model=7"]):
        step.save(tmp_path / str(number))
        before = arrays(step.model)
        step = adam(on(sizes))
        step.restore(tmp_path / str(number))
        assert_same_bits(arrays(step.model), before)
        rows.append(curve(step, steps=1))
    assert_close(np.concatenate(rows), one_device(), 1e-3)


@pytest.mark.slow
def test_a_step_follows_its_model_to_other_stages():
    step = adam(on("stage=3"))
    first = curve(step, steps=3)
    jaxmp.shard(step.model, mesh(MESHES[1]))
    assert_close(np.concatenate([first, curve(step, steps=3)]), one_device(), 1e-3)


def by_depth():
    """Each layer has its own rate."""

    def scale(update):
        is_stacked = update.ndim > 1 and len(update) == LLAMA.num_layers
        return update * jnp.expand_dims(0.5 ** np.arange(7), range(1, update.ndim)) if is_stacked else update

    return optax.chain(optax.stateless(lambda updates, _: jax.tree.map(scale, updates)), optax.sgd(0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=8),
        optax.chain(optax.clip_by_block_rms(1e-3), optax.sgd(10.0)),
        by_depth(),
    ],
    ids=["factored", "means", "by depth"],
)
def test_an_optimiser_sees_neither_padding_nor_the_order_of_the_stages(optimizer):
    def trained(model):
        step = jaxmp.train_step(model, optimizer)
        curve(step, steps=2)
        return arrays(model) | arrays({"state": step.optimizer_state}, "")

    ours, theirs = trained(on("stage=2,model=3")), trained(tiny(LLAMA))
    jax.tree.map(assert_close, ours, theirs)


@pytest.mark.slow
def test_lora_trains_merges_and_generates_on_stages():
    def results(sizes):
        model = with_random_adapters(jaxmp.add_lora(on(sizes), 2, dropout=0.1, targets="all"))
        losses = curve(adam(model), steps=2)
        ids = jaxmp.generate(model, IDS[:2], max_new_tokens=4, num_beams=2).ids
        output = jaxmp.merge_lora(model)(IDS, MASK, output_hidden_states=True)
        return losses, ids, output.logits, output.hidden_states

    jax.tree.map(assert_close, results("stage=2,context=2,model=2"), results("1x1"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "sparse"])
def test_generation_on_stages(family):
    def generated(sizes):
        return jaxmp.generate(on(sizes, CONFIGS[family]), IDS[:3], attention_mask=MASK[:3], max_new_tokens=5).ids

    assert (generated("stage=3,context=2") == generated("1x1")).all()


@pytest.mark.slow
def test_layers_that_alternate_and_differ_in_reach_form_one_pipeline():
    sizes = {"vocab_size": 61, "hidden_size": 32, "num_layers": 6, "num_heads": 4, "num_kv_heads": 2, "head_dim": 8}
    widths = {
        "mlp_size": 20,
        "expert_size": 12,
        "num_experts": 4,
        "attention_chunk": 4,
        "init_std": 0.2,
        "dropout": 0.1,
    }
    config = jaxmp.models.preset("llama-4-maverick", **sizes, **widths)
    ours, theirs = (adam(on(sizes, config))(BATCH) for sizes in ("stage=2,data=2", "1x1"))
    jax.tree.map(assert_close, ours, theirs)
    assert ours["expert_load"].shape == (3, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::jaxmp.errors.JaxmpWarning")
@pytest.mark.parametrize("heads", [4, 3], ids=["by heads", "in stripes"])
def test_a_window_over_a_split_sequence_on_stages_with_either_attention(heads):
    config = MistralConfig(
        **SIZES | {"num_layers": 2, "num_heads": heads},
        num_kv_heads=1,
        head_dim=8,
        mlp_size=20,
        sliding_window=150,
        init_std=0.2,
    )
    ids = random_ids((2, 530), 61)

    def first_step(sizes):
        return curve(adam(on(sizes, config)), {"input_ids": ids, "labels": ids}, 1)

    wanted = first_step("1x1")
    assert_close(first_step("stage=2,context=2"), wanted)
    with cudnn.imitated(first_use_checks=True) as calls:
        assert_close(first_step("stage=2,context=2"), wanted)
    assert calls


@pytest.mark.slow
def test_check_compares_each_layer_on_stages():
    report = jaxmp.check(LLAMA.build, jaxmp.lm_loss, BATCH, mesh=mesh("stage=3,context=2"))
    assert report.ok, report
    assert "layers over stage" in " ".join(str(jaxmp.explain(on("stage=3"))).split())


def test_initial_weights_are_the_same_bits():
    model = jaxmp.init(CONFIGS["sparse"].build, mesh=mesh("stage=2,model=3"))
    assert_same_bits(arrays(model), arrays(tiny(CONFIGS["sparse"])))


@pytest.mark.slow
def test_a_users_own_loop_trains_on_stages():
    def losses(sizes):
        model = on(sizes)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            loss, gradients = nnx.value_and_grad(lambda model: jnp.divide(*jaxmp.lm_loss(model, BATCH)))(model)
            optimizer.update(model, gradients)
            return loss

        model.train()
        return [step(model, optimizer) for _ in range(2)], arrays(model)

    jax.tree.map(assert_close, losses("stage=2,model=3"), losses("1x1"))


@pytest.mark.slow
def test_two_processes_hold_a_stage_each_and_one_device_resumes_their_run(tmp_path):
    def job(steps, out):
        return [*lm_job(tmp_path, steps), "--holdout", 0.12, "--eval-interval", 4, "--out", tmp_path / out]

    pair = start_two([*job(4, "two"), "--mesh", "stage=2,context=2"], tmp_path)
    run(main, *job(6, "one"), "--mesh", "model=1")
    for status, output in list(map(finish, pair)):
        assert status == 0, output
    run(main, *job(6, "two"), "--mesh", "model=1")
    ours, theirs = logged(tmp_path / "two"), logged(tmp_path / "one")
    assert_close([row["loss"] for row in ours], [row["loss"] for row in theirs], 1e-3)
    assert_close(ours[3]["eval_loss"], theirs[3]["eval_loss"], 1e-3)
