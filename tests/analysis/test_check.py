import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxmp
from jaxmp import JaxmpError, nn
from jaxmp.analysis.observe import observe
from jaxmp.cli.main import main
from jaxmp.models import BertConfig, ChatGLMConfig, GLM4Config, GPT2Config
from tests.helpers import (
    TINY,
    TINY_GLM,
    TINY_LLAMA,
    TINY_T5,
    arrays,
    assert_same_bits,
    checkpoint,
    mesh,
    random_ids,
    run,
    tiny,
)
from tests.marks import slow

IDS = random_ids((4, 6), 64)
BATCH = {"input_ids": IDS, "labels": IDS}
SHIPPED = {
    "glm": TINY_GLM,
    "llama": TINY_LLAMA.replace(dropout=0.1),
    "t5": TINY_T5.replace(num_layers=1),
    "chatglm": ChatGLMConfig(**TINY, vocab_size=252, mlp_size=100),
    "glm4": GLM4Config(**TINY, vocab_size=252, mlp_size=100, num_kv_heads=4, sandwich_norm=True),
    "gpt2": GPT2Config(**TINY, vocab_size=252, max_positions=8),
    "bert": BertConfig(**TINY, vocab_size=252, max_positions=8),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_passes_on_an_even_and_an_uneven_mesh(name, monkeypatch):
    seen = {}

    def once(model, *arguments):
        """The one-device side is the same both times."""
        if (size := nn.mesh_of(model).size) not in seen:
            seen[size] = observe(model, *arguments)
        return seen[size]

    monkeypatch.setattr("jaxmp.analysis.check.observe", once)
    for shape in ("2x2", "1x8"):
        report = jaxmp.check(tiny(SHIPPED[name]), None, BATCH, mesh=mesh(shape))
        assert report.ok and report.module is None and not report.warnings, report
        assert all(stage.compared for stage in report.stages) and report.stages[1].compared > 15
        assert 0 < report.stages[1].error < 1e-4


def per_shard(module, fn, in_specs, out_specs):
    return jax.shard_map(fn, mesh=nn.mesh_of(module), in_specs=in_specs, out_specs=out_specs, check_vma=False)


SPLIT = P(None, None, "model")


class Part(nnx.Module):
    """Megatron-style code by hand, which is right on one device whatever its fault."""

    def __init__(self, kind, fault, rngs):
        self.kind, self.faulty = kind, fault == kind
        if kind in ("sum", "bias"):
            self.weight = nn.param({"mlp": 16, "embed": 16}, nnx.initializers.normal(0.3), rngs=rngs)
            self.bias = nn.param({"embed": 16}, nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x):
        if self.kind in ("sum", "bias"):
            return per_shard(self, self._row_split, (SPLIT, P("model"), P()), P())(x, self.weight[...], self.bias[...])
        whole = {
            "softmax": jax.nn.log_softmax,
            "norm": jax.nn.standardize,
            "dropout": lambda x, n=0: x * jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), n), 0.9, x.shape),
        }[self.kind]
        sliced = (lambda x: whole(x, jax.lax.axis_index("model"))) if self.kind == "dropout" else whole
        return per_shard(self, sliced, SPLIT, SPLIT)(x) if self.faulty else whole(x)

    def _row_split(self, x, weight, bias):
        if self.faulty:
            return x @ weight + bias if self.kind == "sum" else jax.lax.psum(x @ weight + bias, "model")
        return jax.lax.psum(x @ weight, "model") + bias


class Layer(nnx.Module):
    def __init__(self, fault, rngs):
        self.norm, self.sum, self.dropout = (Part(kind, fault, rngs) for kind in ("norm", "sum", "dropout"))
        self.inline = fault == "inline"

    def __call__(self, x):
        hidden = per_shard(self, jax.nn.standardize, SPLIT, SPLIT)(x) if self.inline else self.norm(x)
        return x + self.dropout(self.sum(hidden))


class Planted(nnx.Module):
    def __init__(self, fault, rngs):
        self.embedding = nn.Embedding(64, 16, init=nnx.initializers.normal(1.0), rngs=rngs)
        self.layers = nn.Stack(lambda rngs: Layer(fault, rngs), 2, rngs=rngs)
        self.bias, self.softmax = Part("bias", fault, rngs), Part("softmax", fault, rngs)


def planted_loss(model, batch):
    odds = model.softmax(model.embedding.attend(model.bias(model.layers(model.embedding(batch["input_ids"])))))
    return -(odds * jax.nn.one_hot(batch["labels"], 64)).sum(), batch["labels"].size


@pytest.mark.parametrize(
    ("fault", "module", "words"),
    [
        (None, None, "OK"),
        ("softmax", "softmax", "the output of softmax"),
        slow("sum", "layers.0.sum", "the output of layers.0.sum"),
        ("bias", "bias", "the gradient of bias.bias"),  # it starts at zero, so no output shows it yet
        slow("norm", "layers.0.norm", "the output of layers.0.norm"),
        slow("dropout", "layers.0.dropout", "the output of layers.0.dropout"),
        slow("inline", "layers.0", "the code of layers.0, before it calls layers.0.sum"),
    ],
)
def test_a_planted_fault_is_located(fault, module, words):
    report = jaxmp.check(lambda rngs: Planted(fault, rngs), planted_loss, BATCH, mesh=mesh("1x2"))
    assert (report.ok, report.module) == (fault is None, module), report
    assert words in " ".join(str(report).split()) and words in report._repr_html_()


class Residual(nnx.Module):
    def __init__(self, kind, fault, rngs):
        self.part = Part(kind, fault, rngs)

    def __call__(self, x):
        return x + self.part(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words"),
    [("sum", "the output of layers.2.part."), ("bias", "the gradient of layers.4.part.bias.")],
)
def test_a_fault_in_a_mixed_stack_is_located_by_the_number_of_its_layer(kind, words):
    """Outputs blame the first faulty layer, and gradients the last. Their group is neither the first nor the last."""

    def build(rngs):
        sound, faulty, other = (partial(Residual, *each) for each in [(kind, None), (kind, kind), ("norm", None)])
        model = Planted(None, rngs)
        model.layers = nn.Stack.mixed([sound, sound, faulty, other, faulty, sound], rngs=rngs)
        return model

    report = jaxmp.check(build, planted_loss, BATCH, mesh=mesh("1x2"), steps=1)
    assert words in report.message and f"{report.module}." in words and report.module.endswith("part"), report


class Scaled(nnx.Module):
    """On a mesh, one row of its output is 1% too large."""

    def __init__(self, rngs):
        self.weight = nnx.Param(3 + jax.random.normal(rngs.params(), (300, 1000)))

    def __call__(self):
        factor = 1 if nn.mesh_of(self).size == 1 else 1.01
        return self.weight[...].at[7].multiply(factor)


@pytest.mark.parametrize(("most_bytes", "accuracy"), [(2**28, 1e-4), (0, 0.01)], ids=["whole", "sketched"])
def test_the_reported_difference_is_numpys(most_bytes, accuracy, monkeypatch):
    def loss_fn(model, batch):
        return jnp.square(model()).mean(), 1

    monkeypatch.setattr("jaxmp.analysis.observe._MOST_BYTES_KEPT_WHOLE", most_bytes)
    weight = np.asarray(jaxmp.init(Scaled).weight[...], np.float64)
    row_share = np.linalg.norm(weight[7]) / np.linalg.norm(weight)
    report = jaxmp.check(Scaled, loss_fn, BATCH, mesh=mesh("2x1"), steps=1)
    errors = {stage.name: stage.error for stage in report.stages}
    assert errors["initial weights"] == 0
    assert errors["module outputs"] == pytest.approx(0.01 * row_share, rel=accuracy)
    assert errors["gradients"] == pytest.approx((1.01**2 - 1) * row_share, rel=accuracy + 1e-3)  # and the floor


@pytest.mark.slow
def test_a_fault_in_the_loss_or_in_the_initial_weights():
    def loss_fn(model, batch):
        total, weight = planted_loss(model, batch)
        return total / nn.mesh_of(model).size, weight

    assert jaxmp.check(lambda rngs: Planted(None, rngs), loss_fn, BATCH, mesh=mesh("2x1"), steps=1).module == "loss_fn"

    def build(rngs):
        model = Planted(None, rngs)
        model.bias.bias[...] = jnp.full(16, np.random.default_rng().random())
        return model

    report = jaxmp.check(build, planted_loss, BATCH, mesh=mesh("2x1"), reference_mesh=mesh("1x2"), steps=1)
    assert not report and "the initial value of bias.bias" in report.message


class Careless(nnx.Module):
    def __init__(self, rngs):
        self.embedding, self.unused = nn.Embedding(1000, 128, rngs=rngs), nn.RMSNorm(128, rngs=rngs)
        self.stock, self.dropout = nnx.Linear(128, 128, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, input_ids):
        logits = self.embedding.attend(
            nnx.remat(lambda linear, x: linear(x))(self.stock, self.dropout(self.embedding(input_ids)))
        )
        return logits - jax.lax.top_k(logits, 2)[0][..., 1:]


@pytest.mark.slow
def test_warnings_do_not_fail_a_check():
    report = jaxmp.check(Careless, jaxmp.lm_loss, BATCH, mesh=mesh("2x4"), fsdp=True, microbatches=2)
    assert report.ok and len(report.warnings) == 3, report
    for words, warning in zip(
        ["stock.kernel (65.5 kB) is replicated", "unused.weight is trainable but got no", "all-gather"],
        report.warnings,
        strict=True,
    ):
        assert words in warning


class Stock(nnx.Module):
    def __init__(self, rngs, eval_fault=False):
        linears = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)
        self.layers = nnx.Sequential(linears[0], nnx.BatchNorm(32, rngs=rngs), nnx.relu, linears[1])
        self.dropout, self.eval_fault = nnx.Dropout(0.1, rngs=rngs), eval_fault

    def __call__(self, x):
        return self.layers(self.dropout(x)) * (
            nn.mesh_of(self).size if self.eval_fault and self.dropout.deterministic else 1
        )


@pytest.mark.slow
def test_stock_layers_with_state_pass_in_float32_and_eval_mode_and_nan_gradients_do_not_slip_through():
    rng = np.random.default_rng(0)
    batch = rng.normal(size=(16, 8)), 10 * rng.normal(size=(16, 1)) + 20

    def loss_fn(model, batch):
        return jnp.square(model(batch[0]) - batch[1]).sum(), len(batch[0])

    report = jaxmp.check(jaxmp.init(Stock, dtype="bfloat16", fsdp=True), loss_fn, batch, mesh=mesh("2x2"))
    assert report.ok and report.stages[1].error < 1e-5 and report.stages[4].compared == 5, report
    assert "eval mode" in jaxmp.check(lambda rngs: Stock(rngs, True), loss_fn, batch, mesh=mesh("2x1"), steps=1).message

    def kinked(least):
        return lambda model, batch: (
            loss_fn(model, batch)[0] + (nn.mesh_of(model).size >= least and jnp.linalg.norm(0 * model(batch[0]))),
            1,
        )

    report = jaxmp.check(Stock, kinked(2), batch, mesh=mesh("2x1"), steps=1)
    assert "not finite" in report.message and not report.warnings and report.to_dict()["stages"][3]["error"] is None
    with pytest.raises(JaxmpError, match="not finite on the reference too"):
        jaxmp.check(Stock, kinked(1), batch, mesh=mesh("2x1"), steps=1)


@pytest.mark.slow
def test_the_command_checks_a_checkpoint_and_fails_on_a_mismatch():
    arguments = ["check", "--model", checkpoint("llama3-meta-mp2"), "--mesh", "data=2,model=3", "--json"]
    report = json.loads(run(main, *arguments, "--fsdp", "--remat", "--sequence-parallel").stdout)
    assert report["ok"] and report["mesh"] == {"data": 2, "model": 3} and len(report["stages"]) == 5
    assert "MISMATCH" in run(main, *arguments[:-1], "--tolerance", 1e-12, "--steps", 1, code=1).stdout


def test_mistakes():
    model = tiny(TINY_LLAMA)
    before = arrays(model)
    for options, batch, message in [
        ({"mesh": mesh("1x1")}, BATCH, "nothing to compare"),
        ({"mesh": mesh("1x2"), "dtype": "bfloat16"}, BATCH, "always runs in float32"),
        ({"mesh": mesh("1x2")}, BATCH | {"input_ids": IDS + 300}, "the embedding table has 251 rows"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            jaxmp.check(model, None, batch, **options)
    assert_same_bits(arrays(model), before)
