"""PEFT opens our adapters and we open its, with the same logits."""

import dataclasses
import shutil

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.converters.layouts import find_shards
from jaxmp.converters.peft.settings import HARMLESS, REFUSED, USED
from jaxmp.converters.source import open_checkpoint
from jaxmp.nn.paths import general_path
from tests.chat_templates import SIMPLE
from tests.helpers import (
    arrays,
    assert_close,
    chat_tokenizer,
    checkpoint,
    convert,
    edit_json,
    random_ids,
    read_json,
    with_random_adapters,
)
from tests.oracles import call, random_model, torch, transformers

peft = pytest.importorskip("peft")
IDS = random_ids((2, 7), 211)


def inputs_for(name):
    return {"input_ids": IDS, **({"decoder_input_ids": IDS} if "t5" in name else {})}


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        pytest.param("llama", "all", marks=pytest.mark.slow),
        ("gpt2", ["query", "value", "mlp.down"]),
        ("glm4", ["up", "key"]),
        pytest.param("t5", ["cross_attention.query", "up"], marks=pytest.mark.slow),
    ],
)
def test_export(name, targets, tmp_path):
    theirs, inputs = random_model(name), inputs_for(name)
    theirs.save_pretrained(tmp_path / "base")
    model = with_random_adapters(jaxmp.add_lora(jaxmp.load(tmp_path / "base"), 3, alpha=5, targets=targets))
    wanted = model(**inputs).logits
    assert abs(wanted - call(theirs, **inputs).logits.numpy()).max() > 0.1
    jaxmp.save(model, tmp_path / "ours", adapter_only=True)
    convert(tmp_path / "ours", tmp_path / "peft", "--to", "peft")
    convert(tmp_path / "ours", tmp_path / "merged", "--to", "hf")
    assert read_json(tmp_path / "peft" / "adapter_config.json")["base_model_name_or_path"] == str(tmp_path / "base")
    assert_close(call(type(theirs).from_pretrained(tmp_path / "merged"), **inputs).logits, wanted)
    assert_close(call(peft.PeftModel.from_pretrained(theirs, tmp_path / "peft"), **inputs).logits, wanted)


@pytest.mark.slow
def test_an_export_names_the_hub_model_that_its_base_was_converted_from(tmp_path, monkeypatch):
    random_model("llama").bfloat16().save_pretrained(tmp_path / "download")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "download")
    for index, (source, wanted) in enumerate([("owner/model", "owner/model"), (tmp_path / "download", None)]):
        base, ours, theirs = (tmp_path / f"{name}{index}" for name in ("base", "ours", "theirs"))
        convert(source, base)
        jaxmp.save(with_random_adapters(jaxmp.add_lora(jaxmp.load(base))), ours, adapter_only=True)
        assert ("no Hub name" in convert(ours, theirs, "--to", "peft").stdout) == (wanted is None)
        assert read_json(theirs / "adapter_config.json")["base_model_name_or_path"] == wanted

    assert "rounded to bfloat16" in convert(ours, tmp_path / "narrow", "--to", "hf").stdout
    assert "rounded" not in convert(ours, tmp_path / "wide", "--to", "hf", "--dtype", "float32").stdout
    assert_close(jaxmp.load(tmp_path / "wide")(IDS).logits, jaxmp.load(ours)(IDS).logits)


def adapted(name, folder, rows=None, **settings):
    """PEFT's model, as it opens the folder that it saved after every trainable weight has moved."""
    random_model(name).save_pretrained(folder / "base")

    def base():
        model = type(random_model(name)).from_pretrained(folder / "base")
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        return model

    torch.manual_seed(1)
    model = peft.get_peft_model(base(), peft.LoraConfig(**{"r": 4, **settings}))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder / "peft")
    return peft.PeftModel.from_pretrained(base(), folder / "peft").eval()


QV = {"target_modules": ["q_proj", "v_proj"]}
TABLES = {"modules_to_save": ["embed_tokens", "lm_head"]}
ADAPTERS = {
    "rslora": ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    "fused, patterns": (
        "glm4",
        {"target_modules": ["gate_up_proj", "o_proj"], "rank_pattern": {"o_proj": 2}, "alpha_pattern": {"o_proj": 7}},
    ),
    "transposed": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "some layers": ("llama", QV | {"layers_to_transform": [1]}),
    "patterns by layer": (
        "llama",
        QV | {"rank_pattern": {"0.self_attn.q_proj": 2}, "alpha_pattern": {"1.self_attn.v_proj": 3}},
    ),
    "dora": ("glm4", {"target_modules": ["q_proj", "gate_up_proj"], "use_dora": True}),
    "dora, transposed": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "use_dora": True}),
    "added tokens": ("llama", QV | TABLES | {"rows": 216}),
    "added tokens, tied and untrained": ("llama3-tied", QV | {"rows": 216}),
    "tied copies": ("llama3-tied", QV | TABLES),
    "one of a tied pair": ("llama3-tied", QV | {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("llama3-tied", QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "t5's head": ("t5", {"target_modules": ["q"], "modules_to_save": ["lm_head"]}),
    "norms and biases": ("llama-biased", QV | {"modules_to_save": ["input_layernorm"], "bias": "lora_only"}),
    "on the tables": ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    "on a tied table": ("llama3-tied", {"target_modules": ["q_proj", "embed_tokens"]}),
}
QUICK = ("fused, patterns", "patterns by layer", "added tokens", "dora")


@pytest.mark.parametrize(
    "case", [case if case in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in ADAPTERS]
)
def test_import(case, tmp_path):
    name, settings = ADAPTERS[case]
    inputs = inputs_for(name)
    wanted = call(adapted(name, tmp_path, **settings), **inputs).logits
    assert_close(jaxmp.load(tmp_path / "peft")(**inputs).logits, wanted)
    model = jaxmp.load(tmp_path / "base", adapter=tmp_path / "peft")
    assert_close(model(**inputs).logits, wanted)
    # What differs from the base stays in an adapter that is saved from it.
    if not settings.get("use_dora"):
        jaxmp.save(model, tmp_path / "ours", adapter_only=True)
        assert_close(jaxmp.load(tmp_path / "ours")(**inputs).logits, wanted)


@pytest.mark.parametrize("initialisation", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base_is_refused_with_the_remedy(initialisation, tmp_path):
    adapted("llama", tmp_path, **QV, init_lora_weights=initialisation)
    with pytest.raises(JaxmpError, match=f"init_lora_weights='{initialisation}'.*path_initial_model_for_weight"):
        jaxmp.load(tmp_path / "peft")


def test_every_field_of_pefts_config_is_sorted(tmp_path):
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields <= {*USED, *HARMLESS, *REFUSED}
    adapted("llama", tmp_path, **QV)
    file = tmp_path / "peft" / "adapter_config.json"
    edit_json(file, use_magic=True)
    with pytest.warns(JaxmpWarning, match="has use_magic, which jaxmp does not know"):
        open_checkpoint(tmp_path / "peft")
    for change, message in [({"use_dora": True}, "sets use_dora"), ({"lora_bias": True}, "sets lora_bias")]:
        edit_json(file, drop=["use_magic"], **change)
        with pytest.raises(JaxmpError, match=message):
            jaxmp.load(tmp_path / "peft")


def test_a_tensor_without_a_place_is_named(tmp_path):
    adapted("llama", tmp_path, **QV)
    file = tmp_path / "peft" / "adapter_model.safetensors"
    save_file({**load_file(file), "base_model.model.score.weight": np.zeros((2, 48), np.float32)}, file)
    with pytest.raises(JaxmpError, match=r"holds score\.weight.*merge_and_unload"):
        jaxmp.load(tmp_path / "peft")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "llama3-tied"])
def test_whole_modules_train_beside_a_lora_and_go_to_peft(name, tmp_path):
    theirs = random_model(name)
    theirs.save_pretrained(tmp_path / "base")
    model = jaxmp.load(tmp_path / "base")
    jaxmp.add_lora(model, 2, targets=["q_proj", "mlp.down_proj"], modules_to_save=["lm_head", "input_layernorm"])
    before = arrays(model)
    jaxmp.train_step(model, optax.sgd(0.5))({"input_ids": IDS, "labels": IDS})
    moved = {general_path(path) for path, value in arrays(model).items() if (value != before[path]).any()}
    assert moved == {
        "embedding.weight" if "tied" in name else "head.weight",
        "layers.*.attention_norm.weight",
        "layers.*.attention.query.lora.b",
        "layers.*.mlp.down.lora.b",
    }
    jaxmp.save(model, tmp_path / "ours", adapter_only=True)
    convert(tmp_path / "ours", tmp_path / "peft", "--to", "peft")
    wanted = model(IDS).logits
    assert_close(call(peft.PeftModel.from_pretrained(theirs, tmp_path / "peft"), input_ids=IDS).logits, wanted)
    assert_close(jaxmp.load(tmp_path / "peft")(IDS).logits, wanted)


def test_the_adapters_own_tokenizer_template_and_end_token_are_used_and_exported(tmp_path):
    adapted("llama", tmp_path, rows=384, **QV, **TABLES)
    chat_tokenizer(tmp_path / "peft", SIMPLE)
    edit_json(tmp_path / "peft" / "tokenizer_config.json", eos_token="<|start|>")
    convert(tmp_path / "peft", tmp_path / "again", "--to", "peft")
    for folder in ("peft", "again"):
        found = open_checkpoint(tmp_path / folder)
        prompt = found.tokenizer.spell(found.tokenizer.encode_chat([{"role": "user", "content": "a"}]))
        assert (prompt, found.config.eos_token_id) == ("<|start|>user\na<|end|>\n<|start|>assistant\n", (1, 2))


CHATGLM2 = checkpoint("chatglm2-hf")
SHORT_IDS = random_ids((2, 7), 300)


@pytest.mark.slow
def test_an_adapter_for_chatglms_original_form_goes_both_ways(tmp_path):
    """The answer is the base with alpha / rank * B @ A added to its own files."""
    base = open_checkpoint(CHATGLM2)
    weights = {
        name: tensor.read().astype(np.float32) for name, tensor in find_shards(CHATGLM2, None).ranks[0].tensors.items()
    }
    factors = {}
    for name in [name for name in weights if name.endswith(("query_key_value.weight", "dense_h_to_4h.weight"))]:
        outputs, inputs = weights[name].shape
        rng = np.random.default_rng(len(factors))
        a, b = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in [(2, inputs), (outputs, 2)])
        module = "base_model.model." + name.removesuffix(".weight")
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        weights[name] += 3 * b @ a
    for folder in ("merged", "peft"):
        (tmp_path / folder).mkdir()
    save_file(weights, tmp_path / "merged" / "model.safetensors")
    shutil.copy(CHATGLM2 / "config.json", tmp_path / "merged")
    save_file(factors, tmp_path / "peft" / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=6, base_model_name_or_path=str(base.folder)).save_pretrained(tmp_path / "peft")

    wanted = jaxmp.load(tmp_path / "merged")(SHORT_IDS).logits
    assert_close(jaxmp.load(tmp_path / "peft")(SHORT_IDS).logits, wanted)
    convert(tmp_path / "peft", tmp_path / "again", "--to", "peft")
    assert load_file(tmp_path / "again" / "adapter_model.safetensors").keys() == factors.keys()
    assert_close(jaxmp.load(tmp_path / "again")(SHORT_IDS).logits, wanted)


@pytest.mark.slow
def test_a_p_tuning_prefix_is_the_past_of_every_layer(tmp_path):
    """ChatGLM2's code passes it as past keys and values, and counts the tokens' positions from 0."""
    config = open_checkpoint(CHATGLM2).config
    shape = (3, 2 * config.num_layers, config.num_kv_heads, config.head_size)
    table = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    (tmp_path / "prefix").mkdir()
    name = "transformer.prefix_encoder.embedding.weight"
    torch.save({name: table.reshape(3, -1)}, tmp_path / "prefix" / "pytorch_model.bin")
    shutil.copy(CHATGLM2 / "config.json", tmp_path / "prefix")
    edit_json(tmp_path / "prefix" / "config.json", pre_seq_len=3, _name_or_path=str(CHATGLM2))

    convert(CHATGLM2, tmp_path / "hf", "--to", "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype=torch.float32)
    past = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(table.permute(1, 2, 0, 3)[:, None].split(2)):
        past.update(keys, values, layer)
    ids = SHORT_IDS[:1]
    wanted = call(theirs, input_ids=ids, past_key_values=past, position_ids=np.arange(7)[None]).logits
    assert_close(jaxmp.load(tmp_path / "prefix")(ids).logits, wanted)

    convert(tmp_path / "prefix", tmp_path / "again", "--to", "peft")
    assert torch.equal(torch.load(tmp_path / "again" / "pytorch_model.bin")[name], table.reshape(3, -1))
    assert_close(jaxmp.load(tmp_path / "again")(ids).logits, wanted)
