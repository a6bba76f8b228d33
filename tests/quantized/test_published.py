"""Checkpoints that other tools have quantised."""

import numpy as np
import pytest

import jaxmp
from jaxmp import JaxmpError
from tests.helpers import arrays, assert_close, convert, copy_of, edit_json, random_ids, stored, with_random_adapters
from tests.oracles import call, randomised, torch, transformers

bitsandbytes = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")


IDS = random_ids((2, 9), 100)
LLAMA = transformers.LlamaConfig(
    vocab_size=100, hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4
)
GPT2 = transformers.GPT2Config(vocab_size=100, n_embd=64, n_layer=1, n_head=4, n_positions=16)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def in_bitsandbytes(folder, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bfloat16
    return model


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    randomised(LLAMA).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (LLAMA, NF4),
        (LLAMA, NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "float32"}),
        (LLAMA, {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "down_proj"]}),
        (GPT2, NF4),
    ],
    ids=["nf4", "double", "fp4", "gpt2"],
)
def test_bitsandbytes_in_4_bits(config, settings, tmp_path, caplog):
    randomised(config).save_pretrained(tmp_path / "plain")
    theirs = in_bitsandbytes(tmp_path / "plain", **settings)
    theirs.save_pretrained(tmp_path / "small")
    wanted = call(theirs, input_ids=IDS).logits
    assert_close(jaxmp.load(tmp_path / "small")(IDS).logits, wanted)
    assert "stored as bitsandbytes" in caplog.text
    if "bnb_4bit_quant_type" in settings:
        assert_close(jaxmp.load(tmp_path / "small", quantize="nf4")(IDS).logits, wanted)


@pytest.mark.slow
def test_an_adapter_on_our_nf4_gives_the_same_logits_in_peft_on_bitsandbytes(plain, tmp_path):
    ours = with_random_adapters(jaxmp.add_lora(jaxmp.load(plain, quantize="nf4"), 2, targets="all"))
    jaxmp.save(ours, tmp_path / "adapter", adapter_only=True)
    assert "trained on nf4 weights" in convert(tmp_path / "adapter", tmp_path / "peft", "--to", "peft").output
    theirs = peft.PeftModel.from_pretrained(in_bitsandbytes(plain, **NF4), tmp_path / "peft")
    assert_close(ours(IDS).logits, call(theirs, input_ids=IDS).logits, atol=2e-4)


@pytest.mark.slow
def test_bitsandbytes_in_8_bits(plain, tmp_path):
    theirs = in_bitsandbytes(plain, load_in_8bit=True)
    theirs.save_pretrained(tmp_path)
    weight = theirs.model.layers[1].mlp.down_proj.weight
    wanted = bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    assert_close(stored(tmp_path)["params.layers.1.mlp.down.weight"], wanted, atol=1e-6)


def with_fp8(plain, folder, suffix, tile, settings):
    """Writes the checkpoint with a scale for each `tile`, and returns the weights that it stands for."""
    tensors = safetensors.load_file(plain / "model.safetensors")
    model = randomised(LLAMA)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = (side or size for side, size in zip(tile, tensors[name].shape, strict=True))
        scales = torch.nn.functional.max_pool2d(tensors[name].abs()[None], (rows, columns), ceil_mode=True)[0] / 448
        each = torch.kron(scales, torch.ones(rows, columns))[: len(tensors[name]), : tensors[name].shape[1]]
        tensors[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
        tensors[name + suffix] = scales if any(tile) else scales[0, 0]
        tensors[name.replace("weight", "input_scale")] = torch.ones(1)
        model.get_parameter(name).data = tensors[name].float() * each
    model.save_pretrained(folder / "wanted")
    model.config.save_pretrained(folder)
    safetensors.save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return stored(folder / "wanted")


def compressed(**weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("suffix", "tile", "settings"),
    [
        ("_scale_inv", (40, 48), {"quant_method": "fp8", "weight_block_size": [40, 48]}),
        ("_scale", (None, None), {"quant_method": "fp8"}),
        ("_scale", (1, None), {"quant_method": "fbgemm_fp8"}),
        ("_scale", (40, 48), compressed(block_structure=[40, 48])),
        ("_scale", (1, 16), compressed(group_size=16)),
    ],
    ids=["tiles", "whole", "rows", "compressed tiles", "compressed groups"],
)
@pytest.mark.filterwarnings("error::jaxmp.JaxmpWarning")
def test_fp8(suffix, tile, settings, plain, tmp_path):
    wanted = with_fp8(plain, tmp_path, suffix, tile, settings)
    for path, weight in stored(tmp_path).items():
        np.testing.assert_array_equal(weight, wanted[path])


def test_fp8_whose_tiles_are_not_named_is_refused(plain, tmp_path):
    with_fp8(plain, tmp_path, "_scale_inv", (14, 14), {"quant_method": "fp8"})
    with pytest.raises(JaxmpError, match=r"the scales of .* do not fit its shape"):
        stored(tmp_path)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("case", ["chatglm-hf", "chatglm2-hf"])
def test_chatglms_releases(case, bits, tmp_path):
    def quantize(tensors, keep_codes):
        for name in [name for name in tensors if ".layers." in name and tensors[name].ndim == 2]:
            scales = (tensors[name].abs().max(-1).values / (2 ** (bits - 1) - 1)).half()
            codes = torch.round(tensors[name] / scales[:, None]).to(torch.int8)
            tensors[name] = codes.float() * scales.float()[:, None]
            if keep_codes:
                tensors[name] = codes if bits == 8 else codes[:, ::2] * 16 + (codes[:, 1::2] & 15)
                tensors[f"{name}_scale"] = scales

    small, wanted = copy_of(case, tmp_path / "small"), copy_of(case, tmp_path / "wanted")
    for folder in (small, wanted):
        (folder / "pytorch_model.bin.index.json").unlink(missing_ok=True)
        tensors = {}
        for part in sorted(folder.glob("pytorch_model*.bin")):
            tensors |= torch.load(part)
            part.unlink()
        quantize(tensors, folder == small)
        torch.save(tensors, folder / "pytorch_model.bin")
    edit_json(small / "config.json", quantization_bit=bits)
    wanted = arrays(jaxmp.load(wanted))
    for path, weight in arrays(jaxmp.load(small)).items():
        np.testing.assert_array_equal(weight, wanted[path])


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        (compressed(type="int", num_bits=4) | {"format": "pack-quantized"}, "compressed-tensors, pack-quantized"),
    ],
)
def test_other_methods_are_refused_by_name(settings, name, tmp_path):
    folder = copy_of("chatglm2-hf", tmp_path)
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(JaxmpError, match=rf"quantization_config \({name}\).*Use the original checkpoint"):
        jaxmp.load(folder)
