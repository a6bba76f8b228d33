"""A run has at most two shapes of batch, which it compiles before its first step."""

import copy
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxmp.data.examples import Examples, Extent, as_examples
from jaxmp.sharding.placement import Placement
from jaxmp.tasks import LM, Seq2Seq
from jaxmp.training import runner
from jaxmp.training.arranging import list_mask_facts, select_mask_facts
from jaxmp.training.buckets import choose_buckets
from jaxmp.training.packer import Packer
from jaxmp.training.shapes import ShapePlan
from tests.helpers import arrays, assert_same_bits, checkpoint, compilations, examples_of, load_case, mesh, shared_case

LLAMA = "llama2-meta-mp2"
LOG_NORMAL = np.random.default_rng(0).lognormal(5, 0.4, 5000).astype(int).clip(1, 1024)
# One long source among short ones, so that a run has both buckets.
RECORDS = [{"source": "the cat sat " * (12 if n == 0 else 1 + n % 3), "target": "a dog"} for n in range(24)]


class Lengths(Examples):
    packs = True

    def __init__(self, lengths):
        self.lengths = lengths
        self.width = int(lengths.max())

    def __len__(self):
        return len(self.lengths)

    def extents(self, indices):
        return [Extent(self.lengths[indices], self.width)]

    def with_widths(self, widths):
        examples = copy.copy(self)
        (examples.width,) = widths
        return examples


def lay_out_run(lengths, batch_size, packer):
    """For each of 300 steps: the real tokens, the padded width and the arrangement."""
    examples, rng = Lengths(lengths), np.random.default_rng(1)
    batches = [rng.choice(len(examples), batch_size, replace=False) for _ in range(300)]
    plan = ShapePlan(examples, choose_buckets(examples, batch_size, packed=True), packer, batches)
    for indices in batches:
        padded, arrangement = plan.lay_out(indices)
        assert lengths[indices].max() <= padded.width
        yield lengths[indices].sum(), padded.width, arrangement


@pytest.mark.parametrize(("shape", "batch_size", "microbatches"), [("1x1", 8, 1), ("4x2", 32, 1), ("2x1", 30, 3)])
def test_every_batch_fits_one_of_two_shapes_and_they_are_mostly_full(shape, batch_size, microbatches):
    packer = Packer(batch_size, Placement(mesh(shape)), microbatches)
    shapes, real, computed = set(), 0, 0
    for tokens, width, arrangement in lay_out_run(LOG_NORMAL, batch_size, packer):
        shapes.add((width, arrangement.sizes))
        real += tokens
        computed += microbatches * arrangement.rows * arrangement.sizes[0]
        assert sorted(arrangement.examples) == list(range(batch_size))
        rows = arrangement.lengths[0].reshape(-1, microbatches).T.reshape(microbatches, arrangement.rows, -1)
        assert rows.sum(2).max() <= arrangement.sizes[0]
    assert len(shapes) == 2 and real / computed > 0.8


def test_a_rare_long_example_leaves_the_common_batches_small():
    lengths = np.append(LOG_NORMAL[:1000], 16_000)
    steps = list(lay_out_run(lengths, 16, Packer(16, Placement(mesh("1x1")), 1)))
    common = [(tokens, arrangement.sizes[0]) for tokens, width, arrangement in steps if width <= 1024]
    real, computed = np.sum(common, 0)
    assert 0.95 * len(steps) < len(common) < len(steps) and real / computed > 0.7


def test_widths_depend_on_neither_the_mesh_nor_packing():
    """The mask of attention dropout depends on them."""
    packers = None, Packer(8, Placement(mesh("1x1")), 1), Packer(8, Placement(mesh("2x1")), 2)
    widths = {tuple(width for _, width, _ in lay_out_run(LOG_NORMAL, 8, packer)) for packer in packers}
    assert len(widths) == 1


@pytest.mark.parametrize(("most_documents", "expected"), [(3, [8]), (20, [32]), (50, [32, None])])
def test_a_data_set_has_at_most_two_sets_of_mask_facts(most_documents, expected):
    segments = np.stack([np.arange(64) * count // 64 for count in range(1, most_documents + 1)])
    masks = np.ones_like(segments)
    masks[0, 0] = 0  # only one row is not right-padded
    examples = as_examples({"segment_ids": segments, "attention_mask": masks})
    choices = list_mask_facts(examples)
    assert [facts.most_segments for facts in choices] == expected
    for index in range(len(examples)):
        facts = select_mask_facts(examples.batch(np.array([index]), np.array([0]), None), choices)
        assert facts in choices and (facts.most_segments or 64) > index and not facts.right_padded


def test_a_corpus_takes_its_mask_facts_from_the_window_with_most_documents(tmp_path):
    long_lines = ["the cat sat on a mat " * 20] * 4
    (data := tmp_path / "text.txt").write_text("\n".join([*long_lines, *["a"] * 20, *long_lines]))
    model = shared_case(LLAMA)
    examples = examples_of(LM(seq_length=64, documents="line"), model, data, cache=tmp_path)
    assert [facts.most_segments for facts in list_mask_facts(examples)] == [32]


def train(steps, dtype="float32", **options):
    model = load_case(LLAMA, config={"attention_dropout": 0.1}, dtype=dtype)
    Seq2Seq().train(model, RECORDS, steps=steps, batch_size=4, progress=False, **options)
    return model


def count_step_compilations(compiled):
    return sum(details["fun_name"] == "jit(_step)" for details in compiled)


@pytest.mark.parametrize(
    ("pack", "unrolls"),
    [
        (True, True),
        pytest.param(True, False, marks=pytest.mark.slow),
        pytest.param(False, False, marks=pytest.mark.slow),
    ],
)
def test_a_run_compiles_its_step_twice_and_nothing_after_its_first_step(pack, unrolls, monkeypatch):
    monkeypatch.setattr(runner, "may_unroll", lambda _: unrolls)
    monkeypatch.setattr(runner, "room_for", lambda *_: 10**9)
    counts = []
    with compilations() as compiled:
        train(
            12,
            "bfloat16" if unrolls else "float32",
            pack=pack,
            log_interval=1,
            callbacks=[lambda _: counts.append(len(compiled))],
        )
    assert count_step_compilations(compiled) == 2 and counts == [len(compiled)] * 12


@pytest.mark.slow
def test_a_resumed_run_with_two_shapes_gives_the_same_bits(tmp_path):
    train(12, out=tmp_path, log_interval=1, callbacks=[lambda row: row["step"] == 5])
    assert_same_bits(arrays(train(12, out=tmp_path)), arrays(train(12)))


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a second process would find no free GPU memory")
def test_a_second_process_compiles_nothing(tmp_path):
    code = f"""
import collections, sys, jax, jaxmp
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
model = jaxmp.add_lora(jaxmp.load(sys.argv[1], config={{"dropout": 0.1}}), 2)
jaxmp.tasks.Seq2Seq().train(model, {RECORDS}, steps=6, batch_size=4, progress=False)
jaxmp.generate(model, [[5, 6, 7]], max_new_tokens=2)
print(events["compile_requests_use_cache"], events["cache_hits"])
"""

    def count_requests_and_hits(hash_seed):
        variables = {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": str(tmp_path)}
        variables |= {"JAX_NUM_CPU_DEVICES": "1", "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", code, checkpoint(LLAMA)]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return tuple(map(int, result.stdout.split()))

    requests, hits = count_requests_and_hits("1")
    assert hits < requests
    assert count_requests_and_hits("2") == (requests, requests)
