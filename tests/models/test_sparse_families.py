"""Mixtral, Qwen3-MoE, GLM-4.5 and Llama 4 against transformers, on meshes that divide none of their sizes."""

import functools
import json
import math

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp.checkpoint.weights import tensors_of
from jaxmp.cli.main import main
from jaxmp.converters.skeleton import skeleton_of
from jaxmp.nn.experts.routing import Router
from jaxmp.tasks import LM
from tests.helpers import (
    TEXTS,
    arrays,
    assert_close,
    assert_same_bits,
    chat_tokenizer,
    convert,
    examples_of,
    logged,
    mean_loss,
    run,
    stored,
    whole_batch,
)
from tests.models.test_dense_families import BATCH, IDS, LABELS, POSITIONS, REAL, assert_same_texts
from tests.oracles import call, randomised, torch, transformers
from tests.sparse_oracles import FAMILIES, SIZES, sparse_model

MESHES = {
    "mixtral": {"expert": 2, "model": 2},
    "qwen3_moe": {"expert": 3},
    "glm4_moe": {"expert": 2, "data": 2},
    "llama4_text": {"expert": 2},
}
BIAS = "state.layers.1.mlp.router.choice_bias"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    @functools.cache
    def load(family):
        folder = tmp_path_factory.mktemp(family)
        sparse_model(family).save_pretrained(folder)
        return jaxmp.load(folder, mesh=jaxmp.make_mesh(**MESHES[family])), folder

    return load


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_and_gradients(family, loaded, tmp_path):
    ours, _ = loaded(family)
    theirs = sparse_model(family)
    # transformers counts Llama 4's temperature from the start of the row, so its rows have no padding on the left.
    rows = slice(2 if family == "llama4_text" else 3)
    batch = {name: values[rows] for name, values in BATCH.items()}

    def loss_and_logits(model):
        return mean_loss(model, {**batch, "labels": LABELS[rows]}), model(**batch).logits

    (loss, logits), gradients = nnx.jit(nnx.value_and_grad(loss_and_logits, has_aux=True))(ours)

    inputs = batch | {"labels": LABELS[rows], "position_ids": POSITIONS[rows]}
    wanted = theirs(**{key: torch.tensor(value) for key, value in inputs.items()})
    assert_close(np.asarray(logits)[REAL[rows]], wanted.logits.detach()[REAL[rows]], 2e-4)
    assert_close(loss, wanted.loss.item(), 1e-5)
    assert bool(ours.config.balance_loss) == (wanted.aux_loss is not None)

    wanted.loss.backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path)
    holder = nnx.clone(ours)
    nnx.update(holder, gradients)
    found = tensors_of(holder)
    for path, gradient in stored(tmp_path).items():
        assert_close(found[path].read(), gradient, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_generation(family, loaded):
    assert_same_texts(loaded(family)[0], sparse_model(family))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_opens_the_export_of_a_checkpoint(family, loaded, tmp_path):
    ours, folder = loaded(family)
    theirs = sparse_model(family)
    jaxmp.save(ours, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "exported", "--to", "hf")
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "exported", output_loading_info=True
    )
    assert type(exported) is type(theirs)
    assert not any(report.values())
    found, wanted = (call(model, input_ids=IDS, labels=IDS) for model in (exported, theirs))
    assert_close(found.logits, wanted.logits, 1e-6)
    assert_close(found.loss, wanted.loss, 1e-6)
    assert_same_bits(stored(tmp_path / "exported"), stored(folder))


@pytest.mark.slow
def test_a_routers_bias_stays_in_float32(loaded, tmp_path):
    ours, folder = loaded("glm4_moe")
    wanted = {BIAS: sparse_model("glm4_moe").model.layers[1].mlp.gate.e_score_correction_bias.numpy()}
    convert(folder, tmp_path / "half", "--dtype", "bfloat16")
    convert(tmp_path / "half", tmp_path / "exported", "--to", "hf", "--dtype", "float16")
    assert_same_bits(arrays(ours, "state"), wanted)
    assert_same_bits(arrays(jaxmp.load(tmp_path / "exported", param_dtype="float16"), "state"), wanted)


@pytest.mark.slow
def test_decoding_keeps_the_router_in_float32(loaded, monkeypatch):
    route, dtypes = Router.__call__, []

    def noting(router, x):
        routes = route(router, x)
        dtypes.append((x.dtype, router.weight.dtype, routes.probabilities.dtype))
        return routes

    monkeypatch.setattr(Router, "__call__", noting)
    jaxmp.generate(jaxmp.load(loaded("mixtral")[1], dtype="bfloat16"), [[5, 6]], max_new_tokens=1)
    assert dtypes == [("bfloat16", "float32", "float32")] * 2  # in the prefill, and in a step


@pytest.fixture(scope="module")
def with_text(tmp_path_factory):
    """A folder with a GLM-4.5 of one layer and its tokenizer, and a corpus."""
    folder = tmp_path_factory.mktemp("text")
    (folder / "corpus.txt").write_text("\n".join(TEXTS))
    sizes = SIZES | {"vocab_size": 330, "num_hidden_layers": 1, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
    config = transformers.Glm4MoeConfig(**sizes, n_routed_experts=3, num_experts_per_tok=1)
    randomised(config).save_pretrained(chat_tokenizer(folder / "model", ""))
    return folder / "model", folder / "corpus.txt"


def test_the_last_window_of_a_corpus_masks_its_padding(with_text, tmp_path):
    folder, corpus = with_text
    batch = whole_batch(examples_of(LM(seq_length=101), jaxmp.load(folder), corpus, cache=tmp_path))
    assert not batch["attention_mask"].all()
    assert (batch["attention_mask"] == (batch["labels"] >= 0)).all()


@pytest.mark.slow
def test_training_adapters_and_generating_from_the_command_line(with_text, tmp_path):
    folder, corpus = with_text
    flags = ["--task", "lm", "--data", corpus, "--seq-length", 16, "--batch-size", 2, "--steps", 2, "--log-interval", 1]
    flags += ["--config", "balance_loss=0.01", "--lora-rank", 2, "--lora-targets", "experts.down_proj"]
    run(main, "train", "--model", folder, "--out", tmp_path, "--mesh", "data=1,expert=2", *flags)
    assert [row["balance_loss"] > 0 for row in logged(tmp_path)] == [True, True]
    options = ["--mesh", "data=1,model=1", "--max-new-tokens", 3, "--json"]
    assert json.loads(run(main, "generate", "--model", tmp_path, *options, "The cat").stdout)


# The parameters of the released language models, in billions: without GLM-4.5's prediction layer.
@pytest.mark.parametrize(
    ("name", "billions"),
    [("mixtral-8x7b", 46.7), ("qwen3-30b-a3b", 30.5), ("glm-4.5-air", 106.9), ("llama-4-maverick", 400.7)],
)
def test_the_presets_sizes(name, billions):
    shapes = nnx.filter_state(skeleton_of(jaxmp.models.preset(name)).shapes, nnx.Param)
    assert round(sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes)) / 1e9, 1) == billions
