"""Training a sparse model: the mesh, microbatches and padding change neither the curve nor the balance loss."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.analysis.compiling import compile_step
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import has_gpu_compiler, read_target
from jaxmp.analysis.workload import Workload
from jaxmp.models.mixtral import MixtralConfig
from tests.helpers import arrays, assert_close, logged, mean_loss, random_ids, share, tiny, with_random_adapters
from tests.marks import slow

CONFIG = MixtralConfig(
    vocab_size=61, hidden_size=24, num_layers=2, num_heads=3, mlp_size=20, init_std=0.2, dropout=0.1, balance_loss=0.1
)
IDS = random_ids((8, 12), 61)
MASK = np.arange(12) < np.array([12, 3, 7, 9, 2, 12, 5, 4])[:, None]
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK, IDS, -100)}


def on_mesh(sizes, **options):
    return jaxmp.shard(tiny(CONFIG), jaxmp.make_mesh(**sizes), **options)


def curve(model, batch=BATCH, **options):
    step = jaxmp.train_step(model, optax.adam(3e-3), **options)
    rows = jax.device_get([step(batch) for _ in range(20)])
    return {name: np.array([row[name] for row in rows]) for name in ("loss", "balance_loss", "expert_load")}


@functools.cache
def one_device():
    return curve(tiny(CONFIG))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "fsdp", "options", "held"),
    [
        ({"expert": 4, "model": 2}, False, {"shard_optimizer": True}, 1 / 8),
        ({"expert": 3, "data": 2}, True, {"microbatches": 2}, 1 / 6),
    ],
)
def test_twenty_steps_are_one_devices(sizes, fsdp, options, held):
    model = on_mesh(sizes, fsdp=fsdp)
    jax.tree.map(assert_close, curve(model, **options), one_device())
    assert one_device()["loss"][-1] < 0.7 * one_device()["loss"][0]
    assert share(model.layers.block.mlp.experts.up.weight[...]) == held


@pytest.mark.slow
def test_the_trainer_logs_the_load_of_real_tokens_and_evaluates_without_the_balance_loss(tmp_path):
    rows = [{name: values[row] for name, values in BATCH.items()} for row in range(8)]
    model = tiny(CONFIG.replace(dropout=0))
    with_balance = float(jax.jit(mean_loss)(model, BATCH))
    options = {"steps": 1, "batch_size": 8, "log_interval": 1, "eval_interval": 1}
    jaxmp.Trainer(model, rows, optimizer=optax.sgd(0), eval_data=rows, out=tmp_path, **options).fit()

    (row,) = logged(tmp_path)
    assert row["loss"] == pytest.approx(with_balance, abs=1e-5)
    assert row["eval_loss"] == pytest.approx(with_balance - row["balance_loss"], abs=1e-5)
    assert row["balance_loss"] > 0.1
    choices = np.array(row["expert_load"]) * MASK.sum() * CONFIG.experts_per_token * CONFIG.num_layers
    assert_close(choices, choices.round(), 0.01)
    assert row["expert_imbalance"] >= max(row["expert_load"]) * CONFIG.num_experts > 1


@pytest.mark.slow
def test_lora_on_the_experts_trains_and_merges():
    model = with_random_adapters(jaxmp.add_lora(on_mesh({"expert": 2, "model": 2}), 2, targets=["up", "down"]))
    before = arrays(model)
    step = jaxmp.train_step(model, optax.sgd(0.1))
    step(BATCH)
    changed = {path.split(".", 3)[3] for path, array in arrays(model).items() if (array != before[path]).any()}
    assert changed == {f"mlp.experts.{name}.lora.{factor}" for name in ("up", "down") for factor in "ab"}

    adapted = model(IDS).logits
    assert_close(jaxmp.merge_lora(model)(IDS).logits, adapted)


def test_lora_on_the_experts_refuses_dropout():
    with pytest.raises(jaxmp.JaxmpError, match="LoRA on experts has no dropout"):
        jaxmp.add_lora(tiny(CONFIG), targets="up", dropout=0.1)


def test_a_balance_loss_that_would_be_lost_is_refused():
    class Rematerialised(nnx.Module):
        def __init__(self, rngs):
            self.embedding = nn.Embedding(61, 8, rngs=rngs)
            self.mlp = nn.MixtureOfExperts(8, 8, experts=4, balance_loss=0.1, rngs=rngs)

        def __call__(self, input_ids):
            return jax.checkpoint(self.mlp)(self.embedding(input_ids))

    with pytest.raises(jaxmp.JaxmpError, match="balance loss cannot reach"):
        jax.eval_shape(lambda: jaxmp.lm_loss(Rematerialised(nnx.Rngs(0)), {"input_ids": IDS, "labels": IDS % 8}))


@pytest.mark.parametrize(("compiler", "model"), [("cpu", 1), slow("cpu", 2), slow("gpu", 2)])
def test_a_step_reads_a_layers_experts_in_their_stack(compiler, model):
    """The experts are frozen and the batch is small, so a copy of one layer's would be most of the scratch."""
    if compiler == "gpu" and not has_gpu_compiler():
        pytest.skip("the GPU compiler is not installed")
    config = CONFIG.replace(hidden_size=384, mlp_size=4096, num_experts=64, dropout=0)
    options = Options(model=model, lora_rank=2, runner="scanned")
    step = compile_step(Workload(config.build, BATCH), read_target(f"{model}xH100", compiler), options)
    one_projection = 64 * 4096 * 384 * 4 / model
    assert step.memory_analysis().temp_size_in_bytes < one_projection / 2
