"""LoRA on the sparse families: PEFT opens our adapters, and we open its, with the same logits.

Our side is the merged export, run by transformers. It needs no compilation, and one test shows that it is the model.
"""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.converters.source import open_checkpoint
from jaxmp.nn.adapters import adapters_of
from tests.helpers import assert_close, convert, edit_json, random_ids, with_random_adapters
from tests.oracles import call, torch, transformers
from tests.sparse_oracles import FAMILIES, sparse_model

peft = pytest.importorskip("peft")
IDS = random_ids((2, 7), 211)
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for family in FAMILIES:
        sparse_model(family).save_pretrained(folder / family)
    return folder


def logits_of(model):
    return call(model, input_ids=IDS).logits


def merged_logits(adapter, folder):
    convert(adapter, folder / "merged", "--to", "hf", "--overwrite")
    return logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder / "merged"))


def pefts_logits(family, adapter):
    logits = logits_of(peft.PeftModel.from_pretrained(sparse_model(family), adapter))
    assert (logits - logits_of(sparse_model(family))).abs().max() > 0.05
    return logits


def trained_by_peft(base, folder, **settings):
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **settings)
    torch.manual_seed(0)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(folder)
    return logits_of(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("family", "targets", "whole"),
    [
        ("mixtral", ["q_proj", "w3"], ["router"]),
        ("glm4_moe", ["shared_experts.gate_proj", "mlp.down"], []),
        ("llama4_text", ["v_proj", "up", "experts.gate_up_proj", "experts.down_proj"], []),
    ],
)
def test_export(family, targets, whole, bases, tmp_path):
    model = jaxmp.add_lora(jaxmp.load(bases / family), 3, alpha=5, targets=targets, modules_to_save=whole)
    jaxmp.save(with_random_adapters(model), tmp_path / "ours", adapter_only=True)
    convert(tmp_path / "ours", tmp_path / "peft", "--to", "peft")
    wanted = pefts_logits(family, tmp_path / "peft")
    assert_close(merged_logits(tmp_path / "ours", tmp_path), wanted)
    assert_close(merged_logits(tmp_path / "peft", tmp_path), wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": FUSED[1:], "use_rslora": True}),
        ("glm4_moe", {"target_modules": ["gate_proj", "up_proj", "gate"], "alpha_pattern": {"gate.weight": 9}}),
        ("llama4_text", {"target_modules": ["up_proj"], "target_parameters": FUSED}),
    ],
)
def test_import(family, settings, bases, tmp_path):
    wanted = trained_by_peft(bases / family, tmp_path / "peft", **settings)
    assert_close(merged_logits(tmp_path / "peft", tmp_path), wanted)
    if family == "llama4_text":
        assert_close(jaxmp.load(tmp_path / "peft")(IDS).logits, wanted, 2e-4)


def adapter_of_transformers_4(base, folder, **settings):
    """With a module for each expert. Returns the logits of the base with the updates added."""
    rng = np.random.default_rng(0)
    weights = load_file(base / "model.safetensors")
    tensors = {}
    for expert, projection, rank, alpha in [(0, "w1", 2, 4), (3, "w1", 3, 7), (4, "w2", 2, 4)]:
        module = f"model.layers.1.block_sparse_moe.experts.{expert}.{projection}"
        outputs, inputs = weights[f"{module}.weight"].shape
        a, b = (rng.normal(0, 0.3, shape).astype("f") for shape in [(rank, inputs), (outputs, rank)])
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        weights[f"{module}.weight"] = weights[f"{module}.weight"] + alpha / rank * b @ a
    shutil.copytree(base, folder / "sum")
    save_file(weights, folder / "sum" / "model.safetensors", {"format": "pt"})
    (folder / "peft").mkdir()
    save_file(tensors, folder / "peft" / WEIGHTS)
    settings |= {"peft_type": "LORA", "base_model_name_or_path": str(base), "lora_alpha": 4}
    settings["alpha_pattern"] = {"block_sparse_moe.experts.3.w1": 7}
    (folder / "peft" / "adapter_config.json").write_text(json.dumps(settings))
    return logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder / "sum"))


def test_import_of_an_adapter_on_single_experts(bases, tmp_path):
    wanted = adapter_of_transformers_4(bases / "mixtral", tmp_path, lora_dropout=0.1)
    assert_close(merged_logits(tmp_path / "peft", tmp_path), wanted)
    assert "LoRA on experts has no dropout" in open_checkpoint(tmp_path / "peft").notices[-1]


def test_what_cannot_be_imported_is_named(bases, tmp_path):
    trained_by_peft(bases / "llama4_text", tmp_path, target_modules=[], target_parameters=FUSED)
    edit_json(tmp_path / "adapter_config.json", drop=["peft_version"])
    with pytest.raises(JaxmpError, match=r"gate_up_proj are square.*earlier PEFT.*merge_and_unload"):
        open_checkpoint(tmp_path)
    edit_json(tmp_path / "adapter_config.json", target_parameters=["embed_tokens.weight"])
    with pytest.raises(JaxmpError, match=r"target_parameters to embed_tokens\.weight.*merge_and_unload"):
        open_checkpoint(tmp_path)


def test_pefts_gate_is_not_taken_for_the_router_in_silence(bases):
    with pytest.warns(JaxmpWarning, match="not the router"):
        model = jaxmp.add_lora(jaxmp.load(bases / "mixtral"), targets=["w2", "gate"])
    assert sorted(adapters_of(model)) == [f"layers.*.mlp.experts.{name}.lora" for name in ("down", "gate")]
