"""Mistral, Qwen2, Qwen3 and SmolLM3, and the attention of Llama 4 and GLM-4.5, against transformers."""

import copy
import functools
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from jaxmp import nn
from jaxmp.checkpoint.weights import tensors_of
from jaxmp.models import LlamaConfig
from jaxmp.nn.rotary import TemperatureTuning
from tests.helpers import assert_close, assert_same_bits, convert, mean_loss, mesh, random_ids, stored, texts
from tests.oracles import call, new_tokens, randomised, torch, transformers

SIZES = {"vocab_size": 211, "hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
# The class, its settings, the mesh, and the beams. Every window is shorter than the prompts and the continuations.
FAMILIES = {
    "mistral": ("Mistral", {"sliding_window": 5, "head_dim": 12}, "2x4", 3),
    "qwen2": ("Qwen2", WINDOW | {"max_window_layers": 1, "rope_parameters": YARN}, "1x5", 1),
    "qwen3": ("Qwen3", {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True}, "2x4", 1),
    "smollm3": ("SmolLM3", WINDOW | {"num_hidden_layers": 3, "no_rope_layer_interval": 2}, "1x4", 1),
}
IDS = random_ids((3, 30), 211)
INDEX = np.arange(30)
REAL = (np.array([[0], [0], [11]]) <= INDEX) & (np.array([[30], [3], [30]]) > INDEX)  # whole, right- and left-padded
LABELS = np.where(REAL & np.roll(REAL, 1, 1), IDS, -100)
BATCH = {"input_ids": IDS, "attention_mask": REAL.astype(int)}
POSITIONS = (REAL.cumsum(1) - 1).clip(0)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def make(name):
        prefix, settings, shape, _ = FAMILIES[name]
        config = getattr(transformers, f"{prefix}Config")(**SIZES | copy.deepcopy(settings))
        theirs, folder = randomised(config), tmp_path_factory.mktemp(name)
        theirs.save_pretrained(folder)
        return jaxmp.load(folder, mesh=mesh(shape)), theirs, folder

    return make


def assert_same_texts(ours, theirs, beams=1):
    """Each row, whatever its padding, gives what transformers makes of it alone."""
    options = {"max_new_tokens": 14, "num_beams": beams, "min_new_tokens": 14}
    wanted = [new_tokens(theirs, ids[real][None], **options)[0][0] for ids, real in zip(IDS, REAL, strict=True)]
    assert texts(jaxmp.generate(ours, **BATCH, **options)) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_loss_and_gradients(name, pair, tmp_path):
    ours, theirs, _ = pair(name)

    def loss_and_logits(model):
        return mean_loss(model, {**BATCH, "labels": LABELS}), model(**BATCH).logits

    (loss, logits), gradients = nnx.jit(nnx.value_and_grad(loss_and_logits, has_aux=True))(ours)

    theirs = copy.deepcopy(theirs)
    inputs = BATCH | {"labels": LABELS, "position_ids": POSITIONS}
    wanted = theirs(**{key: torch.tensor(value) for key, value in inputs.items()})
    assert_close(np.asarray(logits)[REAL], wanted.logits.detach()[REAL], 2e-4)
    assert_close(loss, wanted.loss.item(), 1e-5)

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
@pytest.mark.parametrize("name", FAMILIES)
def test_generation(name, pair):
    ours, theirs, _ = pair(name)
    assert_same_texts(ours, theirs, beams=FAMILIES[name][3])


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_opens_an_export(name, pair, tmp_path):
    ours, theirs, folder = pair(name)
    jaxmp.save(ours, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "exported", "--to", "hf")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert type(exported) is type(theirs)
    assert_close(call(exported, input_ids=IDS).logits, call(theirs, input_ids=IDS).logits, 1e-6)
    assert_same_bits(stored(tmp_path / "exported"), stored(folder))


def with_weights_of(theirs, config, shape):
    """A model of a family that has no name map."""
    names = {"model.": "", "embed_tokens": "embedding", "lm_head": "head", "input_layernorm": "attention_norm"}
    names |= {"post_attention_layernorm": "mlp_norm", "self_attn": "attention", "feed_forward": "mlp"}
    names |= {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "output", "_proj": ""}
    weights = {}
    for name, tensor in theirs.state_dict().items():
        weights[functools.reduce(lambda name, old: name.replace(old, names[old]), names, name)] = tensor.numpy()
    return jaxmp.restore(config.build, weights, mesh=mesh(shape))


@dataclass(frozen=True, kw_only=True)
class DenseLlama4(LlamaConfig):
    qk_norm_kind = "l2"
    temperature_tuning = TemperatureTuning(interval=4, scale=0.5)

    @property
    def rotary(self):
        return nn.Rotary(size=self.head_size, theta=self.rope_theta, interleaved=True)

    def rotates(self, number):
        return number != 1

    def chunk_of(self, number):
        return 6 if self.rotates(number) else None


@pytest.mark.slow
def test_llama4s_chunks_norm_and_temperature():
    settings = {"head_dim": 8, "intermediate_size_mlp": 100, "moe_layers": [], "no_rope_layer_interval": 2}
    settings |= {"attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5}
    theirs = randomised(transformers.Llama4TextConfig(**SIZES | settings))
    sizes = {"vocab_size": 211, "hidden_size": 48, "num_layers": 2, "num_heads": 6, "num_kv_heads": 2, "mlp_size": 100}
    ours = with_weights_of(theirs, DenseLlama4(**sizes, rope_theta=5e5, eos_token_id=2), "1x1")

    # Chunks and temperatures count from the start of each document, and not of the row.
    documents = np.broadcast_to((INDEX >= 20).astype(int), IDS.shape)
    logits = np.asarray(ours(**BATCH, segment_ids=documents).logits)
    for row, real in enumerate(REAL):
        for own in filter(np.any, (real & (INDEX < 20), real & (INDEX >= 20))):
            assert_close(logits[row, own], call(theirs, input_ids=IDS[row, own][None]).logits[0], 2e-4)
    assert_same_texts(ours, theirs)


@pytest.mark.slow
def test_dynamic_scaling_follows_each_sequences_own_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 3.0}
    config = transformers.LlamaConfig(
        **SIZES | {"num_hidden_layers": 1}, max_position_embeddings=8, rope_parameters=rope
    )
    theirs = randomised(config)
    theirs.save_pretrained(tmp_path)
    ours = jaxmp.load(tmp_path)

    documents = np.broadcast_to((INDEX >= 20).astype(int), IDS.shape)
    logits = np.asarray(ours(**BATCH, segment_ids=documents).logits)
    for row, real in enumerate(REAL):
        for own in filter(np.any, (real & (INDEX < 20), real & (INDEX >= 20))):
            fresh = copy.deepcopy(theirs)  # it remembers the longest input that it has seen
            assert_close(logits[row, own], call(fresh, input_ids=IDS[row, own][None]).logits[0], 2e-4)

    options = {"max_new_tokens": 14, "min_new_tokens": 14}
    prompts = [ids[real][None] for ids, real in zip(IDS, REAL, strict=True)]
    wanted = [new_tokens(copy.deepcopy(theirs), ids, **options)[0][0] for ids in prompts]
    assert texts(jaxmp.generate(ours, **BATCH, **options)) == wanted


def test_glm45s_rotation_of_half_a_head():
    from transformers.models.glm4_moe import modeling_glm4_moe as glm

    config = transformers.Glm4MoeConfig(hidden_size=32, num_attention_heads=2, head_dim=16)
    x = np.random.default_rng(0).normal(size=(3, 30, 2, 16)).astype("f")
    cos, sin = glm.Glm4MoeRotaryEmbedding(config)(torch.tensor(x), torch.tensor(POSITIONS))
    wanted, _ = glm.apply_rotary_pos_emb(torch.tensor(x), torch.tensor(x), cos, sin, unsqueeze_dim=2)
    assert_close(jax.jit(lambda x: nn.Rotary(size=8)(POSITIONS)(x))(x), wanted, 1e-5)
