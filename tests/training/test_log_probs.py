"""`token_log_probs`, against PyTorch and against the whole logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.checkpoint.weights import tensors_of
from tests.helpers import TINY_GLM, TINY_LLAMA, assert_close, mesh, random_ids, stored, tiny
from tests.marks import first_is_quick

IDS = random_ids((3, 11), 211)
LABELS = np.where(np.random.default_rng(1).random(IDS.shape) < 0.7, IDS, -100)
LABELS[:, 0] = IDS[:, 0]
BATCH = {"input_ids": IDS, "labels": LABELS}
WEIGHTS = np.random.default_rng(2).normal(size=IDS.shape).astype(np.float32)


def from_logits(logits, labels, shift):
    log_probs = np.asarray(jax.nn.log_softmax(logits))
    log_probs = np.roll(log_probs, shift, axis=1)
    found = np.take_along_axis(log_probs, labels.clip(0)[..., None], -1)[..., 0] * (labels >= 0)
    found[:, :shift] = 0
    return found


def weighted(model, batch=BATCH):
    log_probs = jaxmp.token_log_probs(model, batch)
    return (log_probs * WEIGHTS).sum(), log_probs


@pytest.mark.parametrize(
    ("name", "shape"), first_is_quick(("llama", "2x4"), ("t5", "1x3"), ("llama3-tied", "stage=2,context=2"))
)
def test_the_values_and_gradients_are_pytorchs(name, shape, tmp_path):
    from tests.oracles import random_model, torch

    theirs = random_model(name)
    theirs.save_pretrained(tmp_path / "model")
    ours = jaxmp.load(tmp_path / "model", mesh=mesh(shape))
    (_, log_probs), gradients = nnx.jit(nnx.value_and_grad(weighted, has_aux=True))(ours)

    labels = torch.tensor(LABELS)
    logits = theirs(torch.tensor(IDS), labels=labels).logits
    if name != "t5":
        logits, labels = logits[:, :-1], labels[:, 1:]
    wanted = -torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    wanted = torch.nn.functional.pad(wanted, (IDS.shape[1] - wanted.shape[1], 0))
    assert_close(log_probs, wanted.detach())
    assert np.array_equal(log_probs == 0, wanted.detach() == 0)

    (wanted * torch.tensor(WEIGHTS)).sum().backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    nnx.update(ours, gradients)
    found = tensors_of(ours)
    for path, gradient in stored(tmp_path / "gradients").items():
        assert_close(found[path].read(), gradient, 2e-4)


def test_outside_jit_a_glms_labels_are_not_shifted():
    model = tiny(TINY_GLM, "2x3")
    found = jaxmp.token_log_probs(model, {"input_ids": IDS.tolist(), "labels": LABELS.tolist()})
    assert found.dtype == jnp.float32
    assert_close(found, from_logits(model(IDS).logits, LABELS, shift=0))


def test_nothing_predicts_the_first_token_of_a_document():
    model, segments = tiny(TINY_LLAMA), np.broadcast_to(np.arange(11) >= 4, IDS.shape).astype(int)
    found = jaxmp.token_log_probs(model, {"input_ids": IDS, "labels": IDS, "segment_ids": segments})
    wanted = from_logits(model(IDS, segment_ids=segments).logits, np.where(np.arange(11) == 4, -100, IDS), shift=1)
    assert_close(found, wanted)


def test_a_model_of_your_own_gives_its_logits():
    class Own(nnx.Module):
        def __init__(self, rngs):
            self.embedding = nn.Embedding(211, 8, init=nnx.initializers.normal(1), rngs=rngs)

        def __call__(self, input_ids):
            return self.embedding.attend(self.embedding(input_ids))

    model = jaxmp.init(Own)
    assert_close(nnx.jit(jaxmp.token_log_probs)(model, BATCH), from_logits(model(IDS), LABELS, shift=1))


def test_a_bad_label_is_named_and_inside_jit_gives_nan():
    model, batch = tiny(TINY_LLAMA), {"input_ids": IDS, "labels": np.where(np.arange(11) == 5, 251, IDS)}
    with pytest.raises(jaxmp.JaxmpError, match="251"):
        jaxmp.token_log_probs(model, batch)
    assert np.array_equal(np.isnan(nnx.jit(jaxmp.token_log_probs)(model, batch)), batch["labels"] == 251)


@pytest.mark.slow
def test_neither_pass_holds_the_logits_and_the_vocabulary_stays_split():
    config, ids = TINY_LLAMA.replace(vocab_size=40_000, num_layers=1), np.zeros((64, 128), np.int32)

    def scratch(shape):
        gradient = jax.jit(
            jax.grad(lambda model: jaxmp.token_log_probs(model, {"input_ids": ids, "labels": ids}).sum())
        )
        return gradient.lower(jaxmp.init(config.build, mesh=mesh(shape))).compile().memory_analysis().temp_size_in_bytes

    whole = scratch("1x1")
    assert whole < ids.size * config.vocab_size * 4 / 5
    assert scratch("1x4") < whole / 2


@pytest.mark.slow
def test_float16_keeps_large_weights_of_the_tokens_in_range():
    def gradient(dtype):
        model = jaxmp.init(TINY_LLAMA.replace(init_std=0.02, num_layers=1).build, dtype=dtype)
        return nnx.jit(nnx.grad(lambda model: 100 * weighted(model)[0]))(model)["head"]["weight"][...]

    wanted = gradient("float32")
    assert np.linalg.norm(gradient("float16") - wanted) < 0.01 * np.linalg.norm(wanted)
