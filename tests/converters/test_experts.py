"""The files of the sparse families: both layouts of their experts, what is left out or refused, and memory."""

import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmp
from jaxmp import JaxmpError
from jaxmp.checkpoint import writer
from jaxmp.checkpoint.reader import read_tensors
from jaxmp.checkpoint.shares import Share
from jaxmp.converters.convert import plan_export, plan_import
from jaxmp.converters.names import dialect_for
from jaxmp.converters.source import open_checkpoint
from jaxmp.tensor import Tensor
from tests.converters.test_dense_settings import ours_of
from tests.helpers import arrays, assert_same_bits, edit_json, share, stored
from tests.oracles import to_numpy, torch, transformers
from tests.sparse_oracles import FAMILIES, SIZES, sparse_model

FILE = "model.safetensors"
W1 = "model.layers.1.block_sparse_moe.experts.{}.w1.weight"


def saved(family, folder, change=lambda tensors: tensors):
    sparse_model(family).save_pretrained(folder)
    save_file(change(load_file(folder / FILE)), folder / FILE)
    return folder


@pytest.mark.parametrize("family", ["mixtral", "glm4_moe"])
def test_fused_experts_are_read_as_single_ones_are(family, tmp_path):
    fused = {name: to_numpy(tensor) for name, tensor in sparse_model(family).state_dict().items()}
    assert "model.layers.1.mlp.experts.gate_up_proj" in fused.keys() - load_file(saved(family, tmp_path) / FILE).keys()
    assert_same_bits(stored(saved(family, tmp_path / "fused", lambda _: fused)), stored(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({W1.format(3): None}, r"lacks model\.layers\.1\.mlp\.experts\.3\.w1\.weight.*5 experts"),
        ({W1.format(5): np.zeros((20, 24), "f")}, r"experts\.5\.w1\.weight, but the config gives this layer only 5"),
        ({W1.format(2): np.zeros((24, 20), "f")}, r"experts\.2\.w1\.weight has the wrong shape"),
        ({W1.format(2): np.zeros((20, 24), "i1")}, r"experts\.2\.w1\.weight in .* is int8: quantised"),
        ({W1.format(2) + "_scale_inv": np.ones(1, "f")}, r"quantised: .*w1\.weight_scale_inv"),
    ],
    ids=["missing", "extra", "shape", "dtype", "scales"],
)
def test_a_faulty_expert_is_named(changes, message, tmp_path):
    saved("mixtral", tmp_path, lambda old: {name: new for name, new in (old | changes).items() if new is not None})
    with pytest.raises(JaxmpError, match=message):
        open_checkpoint(tmp_path)


def test_faults_of_a_fused_checkpoint_are_named(tmp_path):
    edit_json(saved("llama4_text", tmp_path) / "config.json", num_local_experts=4)
    with pytest.raises(JaxmpError, match=r"experts\.gate_up_proj has the wrong shape.*number of experts"):
        open_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(JaxmpError, match=r"quantised: .*quantization_config \(awq\)"):
        open_checkpoint(tmp_path)


def test_a_prediction_layer_is_left_out_with_a_notice(tmp_path):
    saved("glm4_moe", tmp_path, lambda tensors: tensors | {"model.layers.2.eh_proj.weight": np.zeros((24, 48), "f")})
    assert "next-token-prediction layer model.layers.2" in open_checkpoint(tmp_path).notices[0]
    edit_json(tmp_path / "config.json", drop=["num_mtp_layers"], num_nextn_predict_layers=0)
    with pytest.raises(JaxmpError, match=r"left over: model\.layers\.2\.eh_proj"):
        open_checkpoint(tmp_path)


@pytest.mark.filterwarnings("error::jaxmp.JaxmpWarning")
def test_llama4s_language_model_is_taken_out_of_the_multimodal_one(tmp_path):
    text = sparse_model("llama4_text")
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vision |= {"image_size": 28, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
    config = transformers.Llama4Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Llama4ForConditionalGeneration(config)
    whole.language_model.load_state_dict(text.state_dict())
    whole.save_pretrained(tmp_path / "whole")

    found = open_checkpoint(tmp_path / "whole")
    assert "vision tower (vision_model) and the image projector (multi_modal_projector)" in found.notices[0]
    assert found.config == open_checkpoint(saved("llama4_text", tmp_path / "text")).config
    assert_same_bits(stored(tmp_path / "whole"), stored(tmp_path / "text"))


def meaning_of(config):
    """What transformers builds from its config."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    keys = ("sliding_window", "no_rope_layers", "layer_types", "num_experts_per_tok", "rms_norm_eps", "norm_topk_prob")
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return shapes, [getattr(config, key, None) for key in keys], model.model.rotary_emb.inv_freq.shape


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3], "use_sliding_window": True}),
        ("glm4_moe", {"first_k_dense_replace": 0, "num_local_experts": 16, "partial_rotary_factor": 0.25}),
        ("llama4_text", {"moe_layers": [0, 3], "no_rope_layers": [], "attn_temperature_tuning": False}),
        ("llama4_text", {"interleave_moe_layer_step": 3, "attention_chunk_size": None}),
    ],
)
def test_every_field_of_transformers_config_is_sorted(family, settings, tmp_path):
    values = {"hidden_size": 512, "intermediate_size": 20, "num_hidden_layers": 6, "num_attention_heads": 16} | settings
    theirs = transformers.AutoConfig.for_model(family, **values)
    ours = ours_of(tmp_path, values | {"model_type": family})
    assert not ours.balance_loss
    in_full = ours_of(tmp_path, theirs.to_dict())
    assert in_full.replace(bos_token_id=None, eos_token_id=()) == ours
    written = dialect_for(ours, "hf").write_config(ours, 1)
    assert meaning_of(transformers.AutoConfig.for_model(**written)) == meaning_of(theirs)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}, "sets router_jitter_noise.*set it to 0"),
        ("qwen3_moe", {"num_experts": 4, "num_local_experts": 8}, "two counts of experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "'decoder_sparse_step'"),
        ("glm4_moe", {"n_shared_experts": 0}, "'n_shared_experts'"),
        ("llama4_text", {"moe_layers": ["1"]}, "'moe_layers'"),
        ("llama4_text", {"layer_types": ["chunked_attention"] * 2, "attention_chunk_size": None}, "no attention_chunk"),
        ("llama4", {}, "lacks 'text_config'"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(family, settings, message, tmp_path):
    with pytest.raises(JaxmpError, match=message):
        ours_of(tmp_path, SIZES | settings | {"model_type": family})


def by_rows_only(checkpoint):
    """Its experts refuse to be read more than two at a time."""

    def guarded(tensor):
        def read_rows(start, stop):
            assert stop - start <= 2
            return tensor.rows(start, stop).read()

        return Tensor(tensor.shape, tensor.dtype, lambda: pytest.fail("It was read whole."), read_rows)

    experts = {path: guarded(tensor) for path, tensor in checkpoint.tensors.items() if ".experts." in path}
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | experts)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_large_experts_move_a_few_at_a_time(family, tmp_path, monkeypatch):
    config = transformers.AutoConfig.for_model(family, **SIZES, num_local_experts=8)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "theirs")
    wanted = stored(tmp_path / "theirs")
    monkeypatch.setattr("jaxmp.tensor._MOST_WHOLE_BYTES", 0)
    monkeypatch.setattr("jaxmp.tensor._SLAB_BYTES", 2 * 20 * 24 * 4)

    plan_import(by_rows_only(open_checkpoint(tmp_path / "theirs"))).write(tmp_path / "ours", False, int)
    ours = by_rows_only(open_checkpoint(tmp_path / "ours"))
    plan_export(ours, "hf", 1).write(tmp_path / "exported", False, int)
    assert_same_bits(stored(tmp_path / "ours"), wanted)  # which verifies the checksums
    assert_same_bits(load_file(tmp_path / "exported" / FILE), load_file(tmp_path / "theirs" / FILE))

    monkeypatch.setattr("jaxmp.api.open_resolved", lambda _: ours)
    mesh = jaxmp.make_mesh(expert=2, model=2 if family == "mixtral" else 1)
    model = jaxmp.load(tmp_path / "ours", mesh=mesh)
    assert_same_bits(arrays(model), wanted)
    assert share(model.layers.block.mlp.experts.up.weight[...]) == 1 / mesh.size
    jaxmp.save(model, tmp_path / "saved")
    assert_same_bits({path: read_tensors(tmp_path / "saved")[path].read() for path in wanted}, wanted)


def test_a_chunk_of_a_checkpoint_holds_few_experts():
    experts = Tensor((128, 768, 2048), np.dtype(np.float16), lambda: None)
    assert writer._chunk_shape(Share.whole(experts, holds_experts=True)) == [1, 768, 2048]
