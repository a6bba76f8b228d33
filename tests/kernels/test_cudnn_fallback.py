"""Whatever is wrong with cuDNN, training goes on with the same results, after one warning that says why."""

import warnings

import jax
import numpy as np
import optax
import pytest

import jaxmp
from jaxmp import JaxmpWarning
from tests import cudnn
from tests.attention_cases import job
from tests.helpers import assert_close, mesh
from tests.marks import first_is_quick

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN is imitated only on CPU devices")


def train(name="causal", shape="1x1", lengths=(70,)):
    """The losses, whether the last step calls cuDNN, and the warnings."""
    config, _ = job(name, 70)
    step = jaxmp.train_step(jaxmp.init(config.replace(num_layers=1).build, mesh=mesh(shape)), optax.sgd(0.1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses = [float(step(job(name, length)[1])["loss"]) for length in lengths for _ in range(2)]
    cudnn.calls.clear()
    jax.clear_caches()  # so that lowering meets the kernel again
    step.lower(job(name, lengths[-1])[1])
    return losses, list(cudnn.calls), [str(each.message) for each in caught if each.category is JaxmpWarning]


@pytest.fixture(scope="module")
def portable():
    return train(lengths=(70, 80))[0]


@pytest.mark.slow
def test_a_sound_cudnn_is_tried_on_a_small_input_and_then_used(portable):
    with cudnn.imitated(first_use_checks=True) as calls:
        config, batch = job("causal", 70)
        jaxmp.train_step(jaxmp.init(config.build), optax.sgd(0.1)).lower(batch)
        assert {queries[1] for queries, _ in calls} == {192, 70}
        losses, used, said = train(shape="2x2")
    assert used and not said
    assert_close(losses, portable[:2], 1e-5)


def missing(patch):
    def check():
        raise RuntimeError("cuDNN is not detected.")

    patch.setattr(cudnn.cudnn, "check_cudnn_version", check)


def too_old(patch):
    def check(*_, **__):
        raise RuntimeError("JAX requires cuDNN >= 8.9.4 to use flash cross attention.")

    patch.setattr(cudnn.cudnn, "check_is_flash_attention", check)


def change_the_kernel(patch, change):
    attend = cudnn._attend

    def changed(queries, *rest, **options):
        mixed, log_total = attend(queries, *rest, **options)
        return change(queries, mixed), log_total

    patch.setattr(cudnn, "_attend", changed)


def refuses_the_real_shape(patch):
    def refuse(queries, mixed):
        if queries.shape[1] != 192:
            raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")
        return mixed

    change_the_kernel(patch, refuse)


def wrong_results(patch):
    change_the_kernel(patch, lambda _, mixed: mixed * 1.1)


def wrong_gradients(patch):
    change_the_kernel(patch, lambda _, mixed: 2 * mixed - jax.lax.stop_gradient(mixed))


def not_a_number(patch):
    change_the_kernel(patch, lambda _, mixed: mixed * np.nan)


@pytest.mark.parametrize(
    ("fault", "words"),
    first_is_quick(
        (wrong_gradients, "cuDNN disagrees"),
        (wrong_results, "cuDNN disagrees"),
        (not_a_number, "cuDNN disagrees"),
        (missing, "cuDNN is not detected"),
        (too_old, "requires cuDNN >= 8.9.4"),
        (refuses_the_real_shape, "CUDNN_STATUS_NOT_SUPPORTED"),
    ),
)
def test_a_fault_gives_one_warning_and_the_portable_results(fault, words, portable):
    lengths = (70, 80) if fault is missing else (70,)
    with cudnn.imitated(first_use_checks=True), pytest.MonkeyPatch.context() as patch:
        fault(patch)
        losses, used, said = train(lengths=lengths)
    assert not used and len(said) == 1 and words in said[0] and "falls back to the reference" in said[0]
    assert_close(losses, portable[: len(losses)], 1e-6)


@pytest.mark.slow
def test_if_only_offsets_fail_documents_still_reach_cudnn_as_a_bias(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no packed layout")

    wanted, _, _ = train("documents")
    monkeypatch.setattr(cudnn, "_attend_by_offsets", refuse)
    with cudnn.imitated(hopper=True, first_use_checks=True):
        losses, used, said = train("documents")
    assert {len(bias) for _, bias in used} == {4} and len(said) == 1 and "no packed layout" in said[0]
    assert_close(losses, wanted, 1e-5)
