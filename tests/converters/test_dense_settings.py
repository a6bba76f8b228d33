"""The config.json of the LLaMA-like families is read as transformers reads it, and written so that it reads it back."""

import json
import warnings

import jax
import numpy as np
import pytest
import tokenizers
from flax import nnx

import jaxmp
from jaxmp.converters.fresh import open_config
from jaxmp.converters.names import dialect_for
from jaxmp.errors import JaxmpError, JaxmpWarning
from tests.chat_templates import SIMPLE
from tests.helpers import TEXTS, assert_close
from tests.oracles import torch, transformers

SIZES = {"hidden_size": 512, "intermediate_size": 100, "num_hidden_layers": 8, "num_attention_heads": 32}
FAMILIES = ["mistral", "ministral", "qwen2", "qwen3", "smollm3"]
SLIDING, FULL = "sliding_attention", "full_attention"
ON = {"use_sliding_window": True, "sliding_window": 7}


def ours_of(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    with warnings.catch_warnings():
        warnings.simplefilter("error", JaxmpWarning)
        return open_config(folder / "config.json", {})[0]


def assert_means_the_same(ours, theirs):
    numbers = range(ours.num_layers)
    types = getattr(theirs, "layer_types", None) or [SLIDING] * ours.num_layers
    window = getattr(theirs, "sliding_window", None)
    assert list(map(ours.window_of, numbers)) == [window if kind == SLIDING else None for kind in types]
    assert list(map(ours.rotates, numbers)) == getattr(theirs, "no_rope_layers", [1] * ours.num_layers)
    assert (ours.num_kv_heads or ours.num_heads) == theirs.num_key_value_heads
    assert (ours.vocab_size, ours.tie_embeddings) == (theirs.vocab_size, theirs.tie_word_embeddings)
    assert (ours.max_positions, ours.norm_eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)

    positions = np.arange(0, 200, 7)[None]
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(theirs)
    cos, _ = rotary(torch.zeros(1), torch.tensor(positions))
    assert_close(ours.rotary(positions).cos[:, :, 0, 0], cos[..., : ours.head_size // 2], 5e-5)


def yarn(**settings):
    return {"rope_scaling": {"type": "yarn", "factor": 4.0, **settings}, "max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES if family != "ministral"),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 7, "head_dim": 16, "layer_types": [FULL, SLIDING, SLIDING, SLIDING] * 2}),
        ("qwen2", {"sliding_window": 7, "max_window_layers": 0, "num_key_value_heads": None, "use_mrope": False}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 5}),
        ("qwen3", ON | {"max_window_layers": 5, "layer_types": [SLIDING, FULL] * 4}),
        ("smollm3", ON | {"no_rope_layer_interval": 3}),
        ("smollm3", {"sliding_window": 7, "no_rope_layers": [0, 1] * 4, "layer_types": [SLIDING] * 8}),
        ("qwen2", yarn()),
        ("llama", yarn(original_max_position_embeddings=64, beta_fast=8, beta_slow=2, truncate=False, finetuned=True)),
        ("llama", yarn(attention_factor=0.8) | {"original_max_position_embeddings": 32}),
        ("llama", yarn(factor=None, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=0.7)),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64}),
    ],
)
def test_import_and_export_mean_what_transformers_takes_them_to(family, settings, tmp_path):
    ours = ours_of(tmp_path, SIZES | settings | {"model_type": family})
    assert_means_the_same(ours, transformers.AutoConfig.from_pretrained(tmp_path))

    again = ours_of(tmp_path, dialect_for(ours, "hf").write_config(ours, 1))
    assert again == ours.replace(head_dim=ours.head_size, num_kv_heads=ours.num_kv_heads or ours.num_heads)
    assert_means_the_same(ours, transformers.AutoConfig.from_pretrained(tmp_path))
    assert type(ours).from_dict(json.loads(json.dumps(ours.to_dict()))) == ours


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_of_transformers_config_is_sorted(family, tmp_path):
    assert ours_of(tmp_path, transformers.AutoConfig.for_model(family, **SIZES).to_dict()).num_layers == 8


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen2", {"layer_types": [SLIDING] * 8}, "but no window. Set sliding_window, and use_sliding_window"),
        ("qwen3", {"layer_types": ["linear_attention"] * 8}, "'layer_types'.*holds 'linear_attention'"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "'no_rope_layers'.*has 2 entries"),
        ("smollm3", {"no_rope_layer_interval": 0}, "'no_rope_layer_interval'"),
        ("qwen2", {"use_mrope": True}, "sets use_mrope"),
        ("mistral", {"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "'longrope'.*yarn"),
        ("qwen3", ON | {"rope_parameters": {FULL: {"rope_theta": 5.0}}}, "rotary settings for full_attention"),
        ("mistral", yarn(llama_4_scaling_beta=0.1), "sets llama_4_scaling_beta"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(family, settings, message, tmp_path):
    with pytest.raises(JaxmpError, match=message):
        ours_of(tmp_path, SIZES | settings | {"model_type": family})


@pytest.mark.parametrize(
    ("name", "billions"),
    [("mistral-7b-v0.1", 7.24), ("qwen2.5-7b", 7.62), ("qwen3-8b", 8.19), ("smollm3-3b", 3.08)],
)
def test_presets_have_the_released_sizes(name, billions):
    model = nnx.eval_shape(lambda: jaxmp.models.preset(name).build(nnx.Rngs(0)))
    assert round(sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param))) / 1e9, 2) == billions


def test_qwens_tokenizer_gives_transformers_ids(tmp_path):
    texts = ["It's 12345!\n\n  e\u0301 中文<|im_end|>x", *TEXTS]
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator(texts, 330, 1, False, ["<|endoftext|>"])
    pairs.save_model(str(tmp_path))
    theirs = transformers.Qwen2Tokenizer.from_pretrained(tmp_path, eos_token="<|im_end|>", chat_template=SIMPLE)
    theirs.save_pretrained(tmp_path)
    ours = jaxmp.load_tokenizer(tmp_path)
    assert [ours.encode(text) for text in texts] == theirs(texts)["input_ids"]
    chat = [{"role": "user", "content": texts[0]}]
    assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
