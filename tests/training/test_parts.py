"""The parts of the training loop that need no compiled step."""

import contextlib
import math
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxmp
from jaxmp import AdamW
from jaxmp.kernels.global_norm import clip_by_global_norm, global_norm
from jaxmp.sharding.placement import Placement
from jaxmp.training.counts import Counts, count_batch
from jaxmp.training.divergence import LossMonitor
from jaxmp.training.profiler import Profiler
from tests.helpers import assert_close


def monitored(*losses, grad_norm=1.0):
    monitor = LossMonitor(0, None, optimizer_has_changed=False)
    for step, loss in enumerate(losses, 1):
        monitor.note(step, loss, grad_norm, skipped=not math.isfinite(loss))
    return monitor


def test_only_an_ordinary_loss_with_a_gradient_shows_that_the_weights_before_it_are_good():
    assert monitored(2.0, 2.0, 6.0).known_good_step == 2
    assert monitored(2.0, 2.0, 6.1).known_good_step == 1
    assert monitored(2.0, 2.0, 2.0, grad_norm=0.0).known_good_step == 0


def test_bad_steps_are_put_down_to_the_batches_if_the_weights_still_do_well_on_a_good_one():
    losses = [2.0, 2.0, *[2001.0] * 10]
    assert not monitored(*losses[:-1]).needs_diagnosis
    monitor = monitored(*losses)
    assert monitor.needs_diagnosis
    assert "exploded in steps 3 to 12, from 2 at the start to 2001" in monitor.diagnose({2: 2001.0}.get)
    assert monitor.diagnose({2: 2000.0}.get) is None
    assert not monitor.needs_diagnosis


def test_three_bad_gradients_under_finite_losses_are_a_divergence():
    monitor = monitored(2.0)
    for step in (2, 3, 4):
        assert monitor.diagnose(lambda _: 2.0) is None
        monitor.note(step, 2.0, math.inf, skipped=True)
    assert "Training has diverged" in monitor.diagnose(lambda _: 2.0)


def test_a_run_without_a_good_step_gets_twenty():
    assert not monitored(*[math.nan] * 19).needs_diagnosis
    assert monitored(*[math.nan] * 20).needs_diagnosis


@pytest.mark.parametrize(("steps", "traced"), [(range(10, 20), [12, 13, 14]), (range(2), [1]), (range(4), [2, 3])])
def test_the_profiler_skips_the_steps_that_compile(steps, traced, tmp_path, monkeypatch):
    events = []

    @contextlib.contextmanager
    def trace(*_, **__):
        events.append("start")
        yield
        events.append("stop")

    monkeypatch.setattr(jax.profiler, "trace", trace)
    with contextlib.closing(Profiler(tmp_path, steps)) as profiler:
        for number in steps:
            profiler.before_step(number)
            events.append(number)
            profiler.after_step(number, ())
    assert events[events.index("start") + 1 : events.index("stop")] == traced


def test_tokens_are_counted_without_padding_and_scaled_up_to_the_global_batch():
    ids = np.ones((1, 4), int)
    labels = np.array([[-100, 5, 6, -100]])
    assert count_batch({"input_ids": ids, "labels": labels}, 2, []) == Counts(examples=2, tokens=6, labels=4)
    assert count_batch({"input_ids": ids, "attention_mask": np.array([[1, 0, 0, 0]])}, 1, []) == Counts(1, 1, None)
    assert count_batch({"input_ids": ids, "decoder_input_ids": ids, "labels": labels}, 1, []).tokens == 4 + 3


@pytest.mark.parametrize(
    ("decay", "falling"), [("constant", [1, 1, 1]), ("linear", [1, 0.7, 0.1]), ("cosine", [1, 0.775, 0.1])]
)
def test_the_schedule(decay, falling):
    optimizer = AdamW(1.0, warmup=0.25, decay=decay, final_ratio=0.1)
    assert [optimizer.rate(done, 8) for done in (0, 1, 2, 4, 8)] == pytest.approx([0, 0.5, *falling])


@pytest.mark.parametrize("limit", [1.0, 1e4])
def test_the_norm_and_the_clipping_of_one_cpu_are_optaxs(limit):
    rng = np.random.default_rng(0)
    gradients = [rng.normal(size=shape).astype(np.float32) for shape in [(3, 64, 128), (4097,), ()]]
    placement = Placement(jaxmp.make_mesh(1, 1))
    assert placement.is_on_cpu
    np.testing.assert_allclose(global_norm(gradients, placement), optax.tree.norm(gradients), rtol=1e-6)
    ours, theirs = clip_by_global_norm(limit, placement), optax.clip_by_global_norm(limit)
    assert ours.init(gradients) == theirs.init(gradients)
    jax.tree.map(
        partial(assert_close, atol=1e-7), *(each.update(gradients, each.init(gradients)) for each in (ours, theirs))
    )
