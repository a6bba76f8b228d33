"""`check`, `explain`, `plan` and the count of FLOPs, on sparse models and the `expert` axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import jaxmp
from jaxmp import nn
from jaxmp.analysis.counting import CountedWorkload
from jaxmp.analysis.options import Options
from jaxmp.analysis.search import candidates
from jaxmp.analysis.target import has_gpu_compiler
from jaxmp.gpus import read_gpus
from jaxmp.models import LlamaConfig
from jaxmp.models.mixtral import MixtralConfig
from jaxmp.nn.building import blueprint
from jaxmp.nn.experts import exchange
from jaxmp.nn.experts.routing import Routing
from jaxmp.training.flops import count_products, count_step
from tests.helpers import random_ids

SIZES = {"vocab_size": 64, "hidden_size": 24, "num_layers": 2, "num_heads": 4, "mlp_size": 20}
SPARSE = MixtralConfig(**SIZES)
ROWS = np.random.default_rng(0).normal(size=(4, 16, 8)).astype(np.float32)


class Sparse(nnx.Module):
    """With `tied`, the router's rows differ only in their last bits, so rounding makes every choice."""

    def __init__(self, rngs, tied=False):
        init = nnx.initializers.normal(0.5)
        self.first = nn.MLP(8, 32, init=init, rngs=rngs)
        routing = Routing(normalize=False)  # a single normalized score is always 1, so the router would get no gradient
        self.mlp = nn.MixtureOfExperts(8, 6, experts=5, experts_per_token=1, routing=routing, init=init, rngs=rngs)
        if tied:
            weight = self.mlp.router.weight
            weight[...] = weight[0] + 1e-7 * weight[...]

    def __call__(self, x):
        return self.mlp(self.first(x))


def squares(model, batch):
    return jnp.square(model(batch) - 1).sum(), len(batch)


@pytest.mark.slow
def test_a_near_tie_is_no_mismatch_on_an_uneven_mesh():
    report = jaxmp.check(lambda rngs: Sparse(rngs, tied=True), squares, ROWS, mesh=jaxmp.make_mesh(expert=3, model=2))
    assert report.ok and report.mesh == {"data": 1, "expert": 3, "model": 2}, report
    assert "near-tie" in report.warnings[0]


@pytest.mark.slow
def test_dropped_tokens_are_not_taken_for_a_near_tie(monkeypatch):
    monkeypatch.setattr(exchange, "_room", lambda *_: 8)
    monkeypatch.setattr(exchange, "_count_rounds", lambda *_: 1)
    report = jaxmp.check(Sparse, squares, ROWS, mesh=jaxmp.make_mesh(expert=2), steps=1)
    assert (report.ok, report.module, report.warnings) == (False, "mlp", [])


@pytest.mark.parametrize(("rules", "warnings"), [({"mlp": "expert"}, 0), ({}, 1)])
def test_an_expert_axis_needs_experts_or_a_rule(rules, warnings):
    model = blueprint(LlamaConfig(**SIZES).build, Options(expert=2).setup(rules=rules))
    assert len(jaxmp.explain(model).warnings) == warnings


@pytest.mark.slow
def test_check_takes_rules_that_name_a_third_axis():
    mesh = jaxmp.make_mesh(expert=2)
    report = jaxmp.check(lambda rngs: nn.MLP(8, 6, rngs=rngs), squares, ROWS, mesh=mesh, rules={"mlp": "expert"})
    assert report.ok and not report.warnings, report


def test_explain_shows_the_experts_split_and_the_active_parameters():
    report = jaxmp.explain(blueprint(jaxmp.models.preset("mixtral-8x7b").build, Options(data=2, expert=4).setup()))
    assert "46,702,792,704 parameters" in str(report) and report.active_parameters == 12_879_925_248
    assert "experts over expert" in str(report) and not report.warnings


def test_a_steps_flops_are_those_of_the_chosen_experts():
    ids = random_ids((4, 8), 64)

    def flops(config):
        model = blueprint(config.build, Options(expert=3, model=2).setup())
        return count_step(model, jaxmp.lm_loss, nnx.Param, {"input_ids": ids, "labels": ids}).total

    routers = 6 * ids.size * 2 * 8 * 24
    assert flops(SPARSE) == flops(LlamaConfig(**SIZES | {"mlp_size": 2 * 20})) + routers


def test_products_inside_shard_map_count_on_all_devices():
    rows = PartitionSpec("expert")
    split = jax.shard_map(lambda x: x @ np.ones((8, 3)), mesh=jaxmp.make_mesh(expert=4), in_specs=rows, out_specs=rows)
    assert count_products(jax.make_jaxpr(split)(ROWS).jaxpr) == 2 * ROWS.size * 3


@pytest.mark.slow
def test_the_search_splits_the_experts_rather_than_gather_them():
    work = CountedWorkload.language_modelling(jaxmp.models.preset("mixtral-8x7b").build, 16, 4096)
    fixed = {"dtype": "bfloat16", "fsdp": True, "remat": False, "sequence_parallel": False, "shard_optimizer": False}
    ranked = candidates(work, read_gpus("H100")[0], 16, fixed | {"microbatches": 1})
    assert {each.options.expert for each in ranked} == {1, 2, 4, 8}
    seconds = {each.options.mesh_flag: each.seconds for each in ranked}
    assert seconds["data=2,expert=8,model=1"] < seconds["data=16,model=1"]


@pytest.mark.slow
@pytest.mark.skipif(not has_gpu_compiler(), reason="no GPU compiler")
def test_mixtral_on_h100s_pays_for_the_active_experts_and_sends_little():
    config = jaxmp.models.preset("mixtral-8x7b", num_layers=4)
    job = {"batch_size": 8, "seq_length": 4096, "dtype": "bfloat16", "fsdp": True, "runner": "scanned"}
    found = jaxmp.plan(config, gpus="8xH100", mesh={"data": 2, "expert": -1}, compiler="gpu", **job)

    multiplied = found.sparse.active_parameters - 32000 * 4096  # the input's table is only looked up
    assert found.sparse.active_flops == 6 * multiplied * 4096
    assert 1 < found.sparse.flops / found.sparse.active_flops < 1.3
    assert 1 < found.sparse.bytes_sent / found.sparse.least_bytes_sent < 1.25
    assert "stand in for it" in " ".join(str(found).split())
    assert "A token uses" in str(found) and found.to_dict()["sparse"]["parameters"] > 6e9

    # Tokens and experts travel in 16 bits, and the experts' weights and gradients stay within their two replicas.
    large = [each for each in found.collectives if each.bytes > 1e8]
    of_experts = {(each.kind, each.axis, each.dtype) for each in large if 14336 in each.shape}
    assert of_experts == {("all-gather", "data", "bf16"), ("reduce-scatter", "data", "bf16")}
    assert [(each.dtype, each.count) for each in large if each.kind == "all-to-all"] == [("bf16", 4 * 5)]
    assert not any(each.kind == "all-reduce" for each in large)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [((96, 128), PartitionSpec(None, ("data", "expert"))), ((8, 24), PartitionSpec("data", "expert"))],
)
def test_fsdp_keeps_its_axes_on_one_dimension_if_it_can(shape, wanted):
    placement = Options(data=8, expert=8).setup().placement
    assert placement.storage(shape, ("heads", "head_dim"), over_data=True).spec == wanted
