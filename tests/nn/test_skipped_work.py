"""What carries no loss is not computed: logits without a label, and scores between documents or of padding.

The work is counted as the compiled program runs, by a callback from inside its loops.
"""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.kernels import cross_entropy
from jaxmp.kernels.attention import reference
from jaxmp.nn.arrangement import ArrangedMask
from tests import cudnn
from tests.attention_cases import BATCH, HEADS, SIZE, job, make_layer, result_and_gradients, written_out
from tests.helpers import TINY_LLAMA, arrays, assert_close, mean_loss, mesh, random_ids, tiny
from tests.marks import first_is_quick

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the sizes are a CPU's, and cuDNN is imitated")


def count_runs(monkeypatch, module, name):
    runs, original = [], getattr(module, name)

    def counted(*arguments):
        jax.debug.callback(lambda: runs.append(None))
        return original(*arguments)

    monkeypatch.setattr(module, name, counted)
    return runs


def labelled(count, shape=(4, 500)):
    ids = random_ids(shape)
    chosen = np.zeros(shape, bool)
    chosen[:, 1:].flat[np.random.default_rng(0).choice(chosen[:, 1:].size, count, replace=False)] = True
    return {"input_ids": ids, "labels": np.where(chosen, ids, -100)}


@pytest.mark.slow
def test_logits_are_made_only_for_as_many_chunks_as_the_labels_fill(monkeypatch):
    chunks = count_runs(monkeypatch, cross_entropy, "compute_token_losses")
    step = jaxmp.train_step(tiny(TINY_LLAMA.replace(num_layers=1)), optax.sgd(0.0))
    for labels, wanted in [(0, 1), (100, 1), (251, 2), (1996, 8)]:  # a chunk is an eighth of 2,000 tokens
        chunks.clear()
        assert step(labelled(labels))["weight"] == labels
        jax.effects_barrier()
        assert len(chunks) == wanted


@pytest.mark.parametrize("shape", first_is_quick("3x2", "1x1"))
def test_scattered_labels_give_the_loss_and_gradients_of_the_whole_logits(shape):
    batch, config = labelled(900), TINY_LLAMA.replace(num_layers=1)

    def whole(model):
        logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
        return (optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0)) * (labels >= 0)).sum() / 900

    wanted = nnx.jit(nnx.value_and_grad(whole))(tiny(config))
    found = nnx.jit(nnx.value_and_grad(lambda model: mean_loss(model, batch)))(tiny(config, shape))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), jax.tree.leaves(found), jax.tree.leaves(wanted))


def test_the_portable_attention_visits_no_tile_between_documents_or_of_padding(monkeypatch):
    tiles = count_runs(monkeypatch, reference, "_masked_scores")
    layer, index, x = make_layer("1x1"), np.arange(1024)[None], np.zeros((2, 1024, SIZE), "f")

    def visited(**mask):
        tiles.clear()
        jax.block_until_ready(nnx.jit(lambda layer, mask: layer(x, mask=mask))(layer, nn.Mask(**mask)))
        jax.effects_barrier()
        return len(tiles)

    # A row has 8 x 8 tiles. A causal document of n tiles needs n (n + 1) / 2.
    assert visited(causal=True, segments=index // np.array([[256], [1024]])) == 4 * 3 + 36
    assert visited(keys=index < np.array([[100], [300]])) == 8 * 1 + 8 * 3


LENGTH = 75
LENGTHS = np.array([75, 74, 40, 1, 0])
REAL = np.arange(LENGTH) < LENGTHS[:, None]
DOCUMENTS = np.arange(LENGTH) // np.array([[75], [74], [40], [10], [25]])


def assert_fused_is_the_formula(shape, mask, known, bias=None, **imitation):
    """It returns the shapes of the biases that cuDNN was given."""
    with cudnn.imitated(**imitation) as calls:
        arranged = ArrangedMask(**vars(mask), **known)
        ours = result_and_gradients(nn.Attention.__call__, make_layer(shape), LENGTH, arranged, bias)
    theirs = result_and_gradients(written_out, make_layer("1x1"), LENGTH, mask, bias)
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b, 1e-4 + 1e-5 * np.abs(b).max())
    assert calls
    return {bias for _, bias in calls if len(bias) == 4}


@pytest.mark.parametrize(("shape", "causal"), first_is_quick(("1x1", True), ("1x1", False), ("2x4", True)))
def test_documents_reach_a_hopper_gpu_as_offsets(shape, causal):
    mask = nn.Mask(causal=causal, segments=DOCUMENTS)
    assert not assert_fused_is_the_formula(shape, mask, {"most_segments": 8}, hopper=True)


def test_documents_reach_an_older_gpu_as_a_bias():
    assert assert_fused_is_the_formula("1x1", nn.Mask(causal=True, segments=DOCUMENTS), {"most_segments": 8})


@pytest.mark.parametrize(
    "mask",
    first_is_quick(nn.Mask(causal=True, prefix_length=np.array([70, 3, 50, 1, 0])), nn.Mask(), nn.Mask(causal=True)),
    ids=["prefix", "full", "causal"],
)
def test_padding_on_the_right_reaches_cudnn_as_lengths(mask):
    assert not assert_fused_is_the_formula("2x4", dataclasses.replace(mask, keys=REAL), {"right_padded": True})


def test_all_rows_of_t5s_encoder_share_one_bias():
    biases = assert_fused_is_the_formula("1x1", nn.Mask(keys=REAL), {"right_padded": True}, "relative")
    assert BATCH > 1 and {shape[:2] for shape in biases} == {(1, HEADS)}


@pytest.mark.parametrize(
    ("name", "changes", "needs_bias"),
    first_is_quick(
        ("documents", {}, False),
        ("documents", {"segment_ids": np.arange(140).reshape(2, 70) // 10 % 2}, True),  # a number comes back
        ("documents", {"segment_ids": np.arange(140).reshape(2, 70) // 2}, True),  # too many
        ("padding", {}, False),
    ),
)
def test_a_training_step_finds_out_for_itself_what_cudnn_can_be_told(name, changes, needs_bias):
    config, batch = job(name, 70)
    batch = {**batch, **changes, "labels": np.where(batch.get("attention_mask", 1), batch["labels"], -100)}

    def trained():
        model = jaxmp.init(config.replace(num_layers=1).build, mesh=mesh("1x1"))
        jaxmp.train_step(model, optax.sgd(1.0))(batch)
        return arrays(model)

    wanted = trained()
    with cudnn.imitated(hopper=True) as calls:
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), trained(), wanted)
    assert {len(bias) == 4 for _, bias in calls} == {needs_bias}
