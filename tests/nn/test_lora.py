import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.checkpoint.reader import read_tensors
from tests.helpers import (
    TINY_GLM,
    TINY_LLAMA,
    arrays,
    assert_close,
    assert_same_bits,
    convert,
    mesh,
    random_ids,
    share,
    texts,
    tiny,
    with_random_adapters,
)
from tests.marks import first_is_quick

IDS = random_ids((4, 9))
BATCH = {"input_ids": IDS, "labels": IDS}


@pytest.mark.slow
def test_only_the_adapters_train_and_the_curve_is_the_same_on_a_mesh():
    def curve(shape, fsdp=False, **options):
        model = tiny(TINY_LLAMA.replace(dropout=0.1), shape, fsdp=fsdp, rules={"seq": "model"})
        before = arrays(model)
        step = jaxmp.train_step(jaxmp.add_lora(model, 4, dropout=0.1, targets="all"), optax.adam(1e-2), **options)
        losses = [float(step(BATCH)["loss"]) for _ in range(20)]
        assert_same_bits({path: value for path, value in arrays(model).items() if ".lora." not in path}, before)
        adapters = sum(value.size for path, value in arrays(model).items() if ".lora." in path)
        assert sum(x.size for x in jax.tree.leaves(step.optimizer_state)) == 2 * adapters + 1
        return losses, model

    single, _ = curve("1x1")
    split, model = curve("2x4", fsdp=True, microbatches=2, offload=True)
    assert single[-1] < single[0] - 2
    assert_close(split, single, atol=1e-3)
    assert share(model.layers.block.attention.query.lora.b[...]) == 1 / 8


@pytest.mark.slow
def test_new_adapters_change_nothing_and_merging_keeps_the_outputs_and_the_tie():
    model = tiny(TINY_GLM, "1x8")
    paths, before = list(arrays(model)), model(IDS).logits
    assert_close(jaxmp.add_lora(model, targets=["key", "mlp.down"])(IDS).logits, before, atol=1e-6)
    adapted, generated = with_random_adapters(model)(IDS).logits, texts(jaxmp.generate(model, IDS, max_new_tokens=4))
    assert np.abs(adapted - before).max() > 0.05
    assert_close(jaxmp.merge_lora(model)(IDS).logits, adapted)
    assert list(arrays(model)) == paths and share(model.layers.block.mlp.down.weight[...]) == 1 / 8
    assert texts(jaxmp.generate(jaxmp.shard(model, mesh("1x1")), IDS, max_new_tokens=4)) == generated
    assert len(jax.tree.leaves(jaxmp.train_step(model, optax.sgd(1, 0.9)).optimizer_state)) == len(
        jax.tree.leaves(nnx.state(model, nnx.Param))
    )


@pytest.fixture
def adapter(tmp_path):
    """A model with adapters, saved without its base."""
    jaxmp.save(tiny(TINY_LLAMA), tmp_path / "base")
    model = with_random_adapters(jaxmp.add_lora(jaxmp.load(tmp_path / "base"), 2, alpha=3))
    jaxmp.save(model, tmp_path / "adapter", adapter_only=True)
    return model


def test_an_adapter_is_saved_alone_and_finds_its_base(adapter, tmp_path):
    stored = [path for path in read_tensors(tmp_path / "adapter") if path.startswith("params.")]
    assert len(stored) == 8 and all(".lora." in path for path in stored)
    loaded = jaxmp.load(tmp_path / "adapter", mesh=mesh("2x2"))
    assert_same_bits(arrays(loaded), arrays(adapter))
    assert_close(loaded(IDS).logits, adapter(IDS).logits)
    assert len(jax.tree.leaves(jaxmp.train_step(loaded, optax.sgd(1, 0.9)).optimizer_state)) == 4
    narrow = arrays(jaxmp.load(tmp_path / "adapter", param_dtype="float16"))
    assert {(".lora." in path, value.dtype.name) for path, value in narrow.items()} == {
        (True, "float32"),
        (False, "float16"),
    }

    jaxmp.save(loaded, tmp_path / "whole")
    convert(tmp_path / "adapter", tmp_path / "joined")
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"needs its base.*--adapter"):
        jaxmp.load(tmp_path / "adapter")
    for again in (
        jaxmp.load(tmp_path / "whole"),
        jaxmp.load(tmp_path / "joined"),
        jaxmp.load(tmp_path / "moved", adapter=tmp_path / "adapter"),
        jaxmp.restore(TINY_LLAMA.build, tmp_path / "whole"),
        jaxmp.restore(TINY_LLAMA.build, tmp_path / "moved", adapter=tmp_path / "adapter"),
    ):
        assert_same_bits(arrays(again), arrays(adapter))
        assert again.layers.block.attention.query.lora.scale == 1.5


def test_an_adapter_keeps_the_config_that_its_base_was_loaded_with(adapter, tmp_path):
    fields = {"rope_scaling": jaxmp.nn.RopeScaling(kind="linear", factor=2.0), "max_positions": np.int64(9)}
    model = jaxmp.add_lora(jaxmp.load(tmp_path / "base", config=fields), 2)
    jaxmp.save(model, tmp_path / "scaled", adapter_only=True)
    assert jaxmp.load(tmp_path / "scaled").config == TINY_LLAMA.replace(**fields)


def test_an_adapter_knows_when_its_base_has_changed(adapter, tmp_path):
    jaxmp.save(jaxmp.merge_lora(adapter), tmp_path / "base", overwrite=True)
    with pytest.raises(JaxmpError, match="trained on other weights"):
        jaxmp.load(tmp_path / "adapter")
    with pytest.warns(JaxmpWarning, match="trained on other weights"):
        jaxmp.load(tmp_path / "base", adapter=tmp_path / "adapter")


@pytest.mark.parametrize("change", first_is_quick("merge", "train", "resize", "edit", "remove the base"))
def test_frozen_weights_that_differ_from_their_source_are_saved_with_the_adapter(change, adapter, tmp_path):
    model = jaxmp.load(tmp_path / "adapter")
    if change == "merge":
        jaxmp.merge_lora(model)
    elif change == "train":
        jaxmp.train_step(model, optax.sgd(0.1), trainable="embedding")(BATCH)  # it moves only some rows
    elif change == "resize":
        jaxmp.resize_embeddings(model, 260)
    elif change == "edit":
        model.layers.block.attention.key.weight[...] += 1
    else:
        shutil.rmtree(tmp_path / "base")
    jaxmp.save(jaxmp.add_prefix(model, 2), tmp_path / "second", adapter_only=True)
    again = jaxmp.load(tmp_path / "second")
    jaxmp.save(again, tmp_path / "third", adapter_only=True)
    for loaded in (again, jaxmp.load(tmp_path / "third")):
        assert_same_bits(arrays(loaded), arrays(model))
    assert ("params.layers.0.mlp.up.weight" in read_tensors(tmp_path / "second")) == (change == "remove the base")


@pytest.mark.slow
def test_a_run_keeps_the_checkpoint_that_an_adapter_was_trained_on(tmp_path):
    def train(steps):
        jaxmp.Trainer(tiny(TINY_LLAMA), BATCH, out=tmp_path / "run", steps=steps, keep=1, save_interval=1).fit()

    train(1)
    jaxmp.save(model := jaxmp.add_lora(jaxmp.load(tmp_path / "run")), tmp_path / "adapter", adapter_only=True)
    train(3)
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["1", "1.keep", "3"]
    assert_same_bits(arrays(jaxmp.load(tmp_path / "adapter")), arrays(model))


def test_base_weights_that_are_trained_too_are_saved_with_the_adapter(adapter, tmp_path):
    trainable = nnx.Any(nnx.PathContains("lora"), nnx.PathContains("norm"))
    step = jaxmp.train_step(adapter, optax.adam(0.1), trainable=trainable)
    step(BATCH)
    step.save(tmp_path / "both", adapter_only=True)
    assert_same_bits(arrays(jaxmp.load(tmp_path / "both")), arrays(adapter))
    convert(tmp_path / "both", tmp_path / "peft", "--to", "peft")
    assert_same_bits(arrays(jaxmp.load(tmp_path / "base", adapter=tmp_path / "peft")), arrays(adapter))


def test_peft_has_no_place_for_a_layer_that_is_both_adapted_and_trained(tmp_path):
    jaxmp.save(jaxmp.add_lora(tiny(TINY_LLAMA), modules_to_save="query"), tmp_path / "both")
    assert "which was trained too" in convert(tmp_path / "both", tmp_path / "peft", "--to", "peft", code=1).output


def test_mistakes(adapter, tmp_path):
    model = tiny(TINY_LLAMA)
    for call, message in [
        (lambda: jaxmp.add_lora(model, targets=["query", "q_prj"]), "Unknown LoRA target 'q_prj'.*query"),
        (lambda: jaxmp.add_lora(model, 0), "rank must be a whole number"),
        (lambda: jaxmp.add_lora(model, dropout=1.5), "dropout rate"),
        (lambda: jaxmp.merge_lora(model), "no LoRA adapters"),
        (lambda: jaxmp.save(model, tmp_path / "out", adapter_only=True), "needs a model with adapters"),
        (lambda: jaxmp.add_lora(adapter), "has LoRA adapters already"),
        (lambda: jaxmp.load(tmp_path / "base", adapter=tmp_path / "base"), "is not an adapter"),
        (lambda: jaxmp.restore(TINY_LLAMA.build, tmp_path / "adapter"), "holds only an adapter"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            call()
    assert_same_bits(arrays(model), arrays(tiny(TINY_LLAMA)))
