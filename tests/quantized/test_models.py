"""Quantised models on meshes: their results, LoRA on them, and their checkpoints."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import JaxmpError
from jaxmp.analysis.sparsity import count_parameters
from jaxmp.analysis.target import has_gpu_compiler
from jaxmp.checkpoint.reader import read_tensors
from jaxmp.cli.main import main
from jaxmp.models import MixtralConfig
from jaxmp.nn.quantized import quantization_of
from jaxmp.quantization import Form, dequantized
from jaxmp.tensor import Tensor
from tests.decoding.test_compiled import for_h100s, largest_written_in_a_step
from tests.helpers import (
    TINY_GLM,
    TINY_LLAMA,
    TINY_T5,
    arrays,
    assert_close,
    assert_same_bits,
    convert,
    logged,
    mesh,
    random_ids,
    run,
    tiny,
    with_random_adapters,
)
from tests.marks import first_is_quick
from tests.meshes import curve, held
from tests.processes import MODEL, lm_job

# The MLP's 192 columns are three blocks, which straddle the shards of 2, 4 or 5 devices.
LLAMA = TINY_LLAMA.replace(mlp_size=192, num_layers=3)
SIZES = {"vocab_size": 251, "hidden_size": 32, "num_heads": 4, "num_layers": 2, "init_std": 0.2}
CONFIGS = {
    "llama": LLAMA,
    "glm": TINY_GLM,
    "t5": TINY_T5,
    "sparse": MixtralConfig(**SIZES, mlp_size=128, num_experts=4),
}
IDS = random_ids((4, 7))
BATCH = {"input_ids": IDS, "labels": IDS}
needs_the_compiler = pytest.mark.skipif(not has_gpu_compiler(), reason="the GPU compiler is not installed")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")

    def save(name):
        if not (folder / name).exists():
            jaxmp.save(tiny(CONFIGS[name]), folder / name)
        return folder / name

    return save


def rounded(name, kind):
    """A plain model with the values that the codes stand for."""
    weights = arrays(tiny(CONFIGS[name]))
    for path, weight in weights.items():
        if ".layers." in path and path.endswith(".weight") and weight.ndim > 1 and "router" not in path:
            form = Form(kind, weight.shape, 2 if ".output." in path else 1, experts=".experts." in path)
            weights[path] = dequantized(*form.quantized(Tensor.of(weight)), weight.dtype).read()
    return jaxmp.restore(CONFIGS[name].build, {path.removeprefix("params."): x for path, x in weights.items()})


def adapted(source, shape="1x1", **options):
    return jaxmp.add_lora(jaxmp.load(source, mesh=mesh(shape), **options), 2, targets="all")


@pytest.mark.parametrize(
    ("name", "kind", "shape", "options"),
    first_is_quick(
        ("llama", "nf4", "1x5", {}),
        ("llama", "int8", "2x4", {"fsdp": True}),
        ("glm", "int8", "stage=2,model=2", {}),
        ("t5", "nf4", "1x1", {}),
        ("sparse", "nf4", "expert=2,model=2", {}),
        ("sparse", "int8", "expert=3", {}),
    ),
    ids=str,
)
def test_any_mesh_holds_the_same_codes_and_computes_with_what_they_stand_for(name, kind, shape, options, saved):
    one = jaxmp.load(saved(name), quantize=kind)
    model = jaxmp.load(saved(name), quantize=kind, mesh=mesh(shape), **options)
    plain = rounded(name, kind)
    assert_same_bits(arrays(model), arrays(one))
    assert count_parameters(model) == count_parameters(plain)
    codes = [x for x in jax.tree.leaves(nnx.state(model)) if x.dtype in (np.int8, np.uint8)]
    if name != "sparse":  # its attention is replicated over `expert`
        assert held(codes) <= 1.15 * sum(x.nbytes for x in codes) / mesh(shape).size

    assert_close(model(IDS).logits, plain(IDS).logits)
    assert abs(plain(IDS).logits - tiny(CONFIGS[name])(IDS).logits).max() > 2e-4
    ours, theirs = (jaxmp.generate(each, IDS[:2], max_new_tokens=5) for each in (model, plain))
    assert ours.ids.tolist() == theirs.ids.tolist()
    assert_close(ours.scores, theirs.scores)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "shape", "options"),
    [
        ("llama", "nf4", "2x4", {"fsdp": True}),
        ("llama", "int8", "stage=2,model=3", {}),
        ("sparse", "nf4", "expert=3", {}),
    ],
    ids=str,
)
def test_lora_follows_the_curve_of_a_plain_model_with_those_values(name, kind, shape, options, saved):
    plain = jaxmp.add_lora(rounded(name, kind), 2, targets="all")
    model = adapted(saved(name), shape, quantize=kind, **options)
    ours, theirs = (curve(jaxmp.train_step(each, optax.adam(1e-2)), BATCH) for each in (model, plain))
    assert_close(ours, theirs, atol=1e-3)
    assert ours[-1, 0] < ours[0, 0] - 0.1


@pytest.mark.parametrize("kind", first_is_quick("nf4", "int8"))
def test_the_backward_pass_keeps_no_dequantised_weight(kind, saved):
    graphdef, adapters, rest = nnx.split(adapted(saved("llama"), quantize=kind), nnx.PathContains("lora"), ...)

    def residuals(adapters, rest):
        return jax.vjp(lambda adapters: nnx.merge(graphdef, adapters, rest, copy=True)(IDS).logits, adapters)[1]

    kept = jax.tree.leaves(jax.eval_shape(residuals, adapters, rest))
    assert any(x.dtype in (np.int8, np.uint8) for x in kept)
    assert not [x for x in kept if x.dtype == np.float32 and sorted(x.shape[-2:]) == [48, 192]]


@pytest.mark.slow
def test_an_adapter_is_saved_alone_and_finds_its_base_quantised_again(saved, tmp_path):
    model = with_random_adapters(adapted(saved("llama"), quantize="nf4"))
    jaxmp.save(model, tmp_path / "adapter", adapter_only=True)
    assert all(".lora." in path for path in read_tensors(tmp_path / "adapter") if path.startswith("params."))
    assert_same_bits(arrays(jaxmp.load(tmp_path / "adapter", mesh=mesh("1x5"))), arrays(model))
    assert_same_bits(arrays(jaxmp.restore(LLAMA.build, saved("llama"), adapter=tmp_path / "adapter")), arrays(model))

    original = arrays(jaxmp.load(tmp_path / "adapter", quantize="none"))
    assert_same_bits({path: x for path, x in original.items() if ".lora." not in path}, arrays(tiny(LLAMA)))

    other = tiny(LLAMA)
    other.layers.block.mlp.up.weight[0, 100] *= 2
    jaxmp.save(other, tmp_path / "other")
    with pytest.warns(jaxmp.JaxmpWarning, match=r"other weights.*layers\.0\.mlp\.up"):
        jaxmp.load(tmp_path / "other", adapter=tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shape"), [("nf4", "stage=2,model=2"), ("int8", "1x5")])
def test_saving_whole_merging_and_exporting_keep_the_logits(kind, shape, saved, tmp_path):
    model = with_random_adapters(adapted(saved("llama"), quantize=kind))
    wanted = model(IDS).logits
    jaxmp.save(jaxmp.shard(model, mesh(shape)), tmp_path / "whole")
    jaxmp.save(model, tmp_path / "adapter", adapter_only=True)
    assert_same_bits(arrays(jaxmp.load(tmp_path / "whole")), arrays(model))
    convert(tmp_path / "whole", tmp_path / "converted")
    assert_same_bits(arrays(jaxmp.load(tmp_path / "converted")), arrays(model))

    jaxmp.merge_lora(model)
    assert quantization_of(model) is None
    assert_close(model(IDS).logits, wanted)
    convert(tmp_path / "adapter", tmp_path / "hf", "--to", "hf")
    assert_close(jaxmp.load(tmp_path / "hf")(IDS).logits, wanted)


def test_an_adapter_whose_base_has_gone_is_saved_with_the_codes(tmp_path):
    jaxmp.save(tiny(LLAMA), tmp_path / "base")
    model = adapted(tmp_path / "base", quantize="nf4")
    (tmp_path / "base").rename(tmp_path / "moved")
    jaxmp.save(model, tmp_path / "adapter", adapter_only=True)
    assert_same_bits(arrays(jaxmp.load(tmp_path / "adapter")), arrays(model))


def test_what_cannot_be_done_is_refused(saved):
    with pytest.raises(JaxmpError, match="Unknown value of quantize 'int4'"):
        jaxmp.load(saved("llama"), quantize="int4")
    model = jaxmp.load(saved("llama"), quantize="int8")
    with pytest.raises(JaxmpError, match="is quantised to int8, and such weights cannot be trained"):
        jaxmp.train_step(model, optax.adam(1e-3))
    with pytest.raises(JaxmpError, match="modules_to_save names a quantised layer"):
        jaxmp.add_lora(model, modules_to_save="mlp")
    with pytest.raises(JaxmpError, match="read through its own layer"):
        jaxmp.nn.read(model, model.layers.block.mlp.up.weight)


@pytest.mark.slow
def test_the_commands_train_resume_on_another_mesh_and_use_the_result(tmp_path):
    job = [*lm_job(tmp_path, 4), "--lr-decay-style", "constant", "--lora-rank", 2, "--quantize", "nf4", "--quiet"]
    run(main, *job, "--mesh", "data=1", "--out", tmp_path / "one")
    out = ["--out", tmp_path / "run"]
    run(main, *job, "--mesh", "data=1", *out, "--steps", 2)
    assert "quantize" in run(main, *job, *out, "--quantize", "int8", code=1).stderr
    run(main, *job, "--mesh", "data=2,model=3", *out)
    ours, theirs = ([row["loss"] for row in logged(tmp_path / name) if "loss" in row] for name in ("run", "one"))
    assert len(ours) == 4
    assert_close(ours, theirs)

    def loss(*flags):
        return run(
            main, "eval", "--model", tmp_path / "run", "--data", tmp_path / "data.txt", "--mesh", "data=1", *flags
        ).stdout

    assert loss() == loss("--quantize", "nf4") != loss("--quantize", "none")
    generate = ["generate", "--model", MODEL, "--max-new-tokens", 8, "the cat"]
    assert run(main, *generate, "--quantize", "nf4").stdout != run(main, *generate).stdout
    assert "Add --lora-rank" in run(main, *lm_job(tmp_path, 4), "--quantize", "nf4", *out, code=1).stderr


@pytest.mark.slow
@needs_the_compiler
@pytest.mark.parametrize(
    ("preset", "gpus", "job"),
    [
        (
            "llama-3.3-70b",
            "2xA6000",
            {"mesh": {"model": 2}, "batch_size": 4, "seq_length": 2048, "max_new_tokens": 256},
        ),
        (
            "glm-10b-chinese",
            "1xRTX4090",
            {"mesh": {}, "batch_size": 8, "seq_length": 640, "lora_rank": 8, "remat": True},
        ),
    ],
)
def test_large_models_fit_small_cards(preset, gpus, job):
    found = jaxmp.plan(preset, gpus=gpus, dtype="bfloat16", quantize="nf4", compiler="gpu", **job)
    assert found.fits and "--quantize nf4" in found.flags


@pytest.mark.slow
@needs_the_compiler
@pytest.mark.parametrize(("kind", "rows"), [("nf4", 1), ("nf4", 4), ("int8", 4)])
def test_a_gpus_step_writes_no_dequantised_matrix(kind, rows):
    config = jaxmp.models.preset("llama-2-7b", num_layers=2)
    compiled, _ = for_h100s(config, rows, model=8, quantize=kind)
    assert largest_written_in_a_step(compiled) < config.hidden_size**2 / 8
