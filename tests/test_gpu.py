"""What only a GPU can show. `make gpu` runs it, or: `JAX_PLATFORMS=cuda python -m pytest tests/test_gpu.py`.

Nearly all the time goes to compiling. So every mask runs once, on one GPU, and each other dtype, length and mesh
takes the few masks that reach cuDNN in different ways. The CPU tests run every mask on meshes, with cuDNN imitated.
"""

import functools

import jax
import numpy as np
import optax
import pytest

import jaxmp
from jaxmp.kernels import dispatch
from jaxmp.nn.arrangement import ARRANGEMENT, Arrangement
from tests.attention_cases import CASES, assert_matches_the_oracle, case_name, job
from tests.helpers import TINY_LLAMA, mesh, random_ids, texts

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("error:.*falls back:jaxmp.JaxmpWarning"),  # a fallback fails the test, with its reason
]
# By lengths, by documents, and by a bias that has a gradient.
FEW_CASES = [{"mask": "prefix padding"}, {"mask": "documents"}, {"mask": "padding", "bias": "relative", "prefix": True}]


@pytest.fixture
def fused(monkeypatch):
    """The test must reach a GPU kernel: the reference would give the same numbers. Yields the kernels' names."""
    if float(jax.devices()[0].compute_capability) < 8:
        pytest.skip("needs an Ampere GPU or a later one")
    select_implementation = dispatch.select_implementation
    names = []

    def record_selection(*arguments):
        selected = select_implementation(*arguments)
        names.append(selected and selected.name)
        return selected

    monkeypatch.setattr(dispatch, "select_implementation", record_selection)
    yield names
    assert names and all(names), "no GPU kernel ran"


@pytest.fixture
def largest_mesh():
    """With both axes if there are the GPUs for it."""
    if jax.device_count() == 1:
        pytest.skip("needs 2 devices")
    return "1x2" if jax.device_count() < 4 else f"2x{min(jax.device_count() // 2, 4)}"


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_a_fused_kernel_gives_the_formula(case, fused):
    assert_matches_the_oracle("1x1", 267, dtype="bfloat16", head_dim=64, tolerance=0.03, **case)


@pytest.mark.parametrize("case", FEW_CASES, ids=case_name)
def test_a_fused_kernel_gives_the_formula_on_a_mesh(case, largest_mesh, fused):
    assert_matches_the_oracle(largest_mesh, 267, dtype="bfloat16", head_dim=64, tolerance=0.03, **case)


@pytest.mark.parametrize("case", FEW_CASES, ids=case_name)
def test_a_fused_kernel_gives_the_formula_in_float16_with_wide_heads_and_half_a_tile(case, fused):
    assert_matches_the_oracle("1x1", 320, dtype="float16", head_dim=128, tolerance=0.005, **case)


@pytest.mark.parametrize(("mask", "bias"), [("dense", None), ("documents", "relative")])
def test_a_fused_kernel_gives_the_formula_on_a_long_sequence(mask, bias, fused):
    assert_matches_the_oracle("1x1", 4500, mask, bias=bias, dtype="bfloat16", tolerance=0.03)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("case", FEW_CASES, ids=case_name)
def test_triton_gives_the_formula_with_dropout(case, head_dim, fused):
    assert_matches_the_oracle("1x1", 267, dtype="bfloat16", head_dim=head_dim, dropout=0.2, tolerance=0.03, **case)
    assert set(fused) == {"Triton"}


@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"),
    [("float32", None, 1e-4), ("bfloat16", None, 0.05), ("float32", "nf4", 1e-4), ("float32", "int8", 1e-4)],
)
def test_experts_with_lora_train_and_decode_as_with_the_reference(dtype, quantize, tolerance, fused, tmp_path):
    config = jaxmp.models.MixtralConfig(**vars(TINY_LLAMA.replace(hidden_size=192, mlp_size=136)), num_experts=5)
    jaxmp.save(jaxmp.init(config.build), tmp_path / "model")
    ids = random_ids((3, 50))

    def run_model():
        model = jaxmp.add_lora(jaxmp.load(tmp_path / "model", dtype=dtype, quantize=quantize), 4, targets="all")
        scores = jaxmp.generate(model, ids[:, :8], max_new_tokens=3).scores
        step = jaxmp.train_step(model, optax.adamw(1e-2))
        return [*np.ravel(scores), *(float(step({"input_ids": ids, "labels": ids})["loss"]) for _ in range(3))]

    actual = run_model()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "select_implementation", lambda *_: None)
        jax.clear_caches()
        np.testing.assert_allclose(actual, run_model(), rtol=tolerance)
    jax.clear_caches()


@pytest.mark.parametrize("lora_rank", [None, 4])
def test_the_unrolled_step_with_weight_copies_follows_the_scanned_one(lora_rank, fused):
    config, batch = job("causal", 128)

    def train(runner):
        model = jaxmp.init(config.replace(num_layers=3).build, dtype="bfloat16")
        if lora_rank:
            jaxmp.add_lora(model, lora_rank, targets="all")
        step = jaxmp.train_step(model, optax.adamw(1e-3), runner=runner)
        return [[float(metrics[name]) for name in ("loss", "grad_norm")] for metrics in map(step, [batch] * 5)]

    np.testing.assert_allclose(train("unrolled"), train("scanned"), rtol=0.02)


@pytest.mark.parametrize("case", FEW_CASES, ids=case_name)
def test_the_portable_attention_gives_the_formula_over_several_tiles(case):
    assert_matches_the_oracle("1x1", 1100, dropout=0.2, **case)


@functools.cache
def curve(name, shape, **options):
    """The losses of five steps, and whether the program calls cuDNN."""
    config, batch = job(name, 128)
    if name == "padding":
        batch["labels"] = np.where(batch["attention_mask"], batch["labels"], -100)
    model = jaxmp.init(config.build, mesh=mesh(shape), dtype="bfloat16", **options)
    step = jaxmp.train_step(model, optax.adamw(1e-4))
    return [float(step(batch)["loss"]) for _ in range(5)], "cudnn$fmha" in step.lower(batch).as_text()


def assert_training_follows_the_portable_run(name, shape):
    ours, used = curve(name, shape, fsdp=True, remat="mlp")
    theirs, unused = curve(name, "1x1", attention="portable")
    assert used and not unused
    np.testing.assert_allclose(ours, theirs, atol=0.05)


@pytest.mark.parametrize("name", ["causal", "padding", "documents", "prefix", "t5"])
def test_training_with_cudnn_follows_the_portable_run(name, fused):
    assert_training_follows_the_portable_run(name, "1x1")


@pytest.mark.parametrize("name", ["documents", "t5"])
def test_training_with_cudnn_on_a_mesh_follows_the_portable_run_on_one_device(name, largest_mesh, fused):
    assert_training_follows_the_portable_run(name, largest_mesh)


def test_a_packed_step_with_cudnn_follows_the_padded_portable_one(fused):
    config, batch = job("causal", 128)
    lengths = np.array([128, 41], np.int32)
    batch["labels"] = np.where(np.arange(128) < lengths[:, None], batch["labels"], -100)
    packed = {**batch, ARRANGEMENT: Arrangement(examples=np.arange(2), lengths=(lengths,), sizes=(176,))}

    def losses(batch, **options):
        step = jaxmp.train_step(jaxmp.init(config.build, dtype="bfloat16", **options), optax.adamw(1e-4))
        return [float(step(batch)["loss"]) for _ in range(5)]

    np.testing.assert_allclose(losses(packed), losses(batch, attention="portable"), atol=0.05)


@functools.cache
def continuation(shape, **options):
    config, batch = job("causal", 100)
    real = np.arange(100) >= np.array([[0], [17]])
    model = jaxmp.init(config.build, mesh=mesh(shape), dtype="float16", **options)
    return jaxmp.generate(model, batch["input_ids"], attention_mask=real, max_new_tokens=2)


def assert_continues_as_the_portable_one_does(shape):
    ours, theirs = continuation(shape), continuation("1x1", attention="portable")
    assert texts(ours) == texts(theirs)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=0.05)


def test_a_prompt_read_by_cudnn_continues_as_the_portable_one_does(fused):
    assert_continues_as_the_portable_one_does("1x1")


def test_a_prompt_read_by_cudnn_on_a_mesh_continues_as_the_portable_one_does(largest_mesh, fused):
    assert_continues_as_the_portable_one_does(largest_mesh)
