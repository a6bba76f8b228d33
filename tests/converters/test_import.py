"""The layouts that people have, made here by rewriting the reference checkpoints with PyTorch."""

import shutil
import warnings

import numpy as np
import pytest

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.converters.files import TensorFile
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names import find_dialect
from jaxmp.converters.source import open_checkpoint
from jaxmp.tensor import Tensor
from tests.converters.helpers import flags
from tests.helpers import (
    REFERENCE,
    assert_close,
    assert_same_bits,
    checkpoint,
    convert,
    copy_of,
    edit_json,
    expected,
    heads_of,
    random_ids,
    read_json,
    stored,
    texts,
)
from tests.oracles import call, random_model, rewrite, torch, torch_weights

CASES = sorted(path.parent.name for path in REFERENCE.glob("*/checkpoint"))


def original(case):
    return stored(checkpoint(case), **heads_of(case))


def shard_files(folder):
    return sorted(
        path for path in folder.rglob("*") if path.suffix in (".pt", ".pth", ".bin") and "optim" not in path.name
    )


def rename_all(folder, rename):
    def change(weights):
        for name in list(weights):
            weights[rename(name)] = weights.pop(name)

    for path in shard_files(folder):
        rewrite(path, change)


@pytest.mark.parametrize("case", CASES)
def test_converting_keeps_the_stored_bits(case, tmp_path):
    convert(checkpoint(case), tmp_path / "out", *flags(case))
    weights = stored(tmp_path / "out")
    assert_same_bits(weights, original(case))
    assert {array.dtype.name for array in weights.values()} == {
        read_json(REFERENCE / case / "case.json").get("stored_dtype", "float16")
    }
    assert open_checkpoint(tmp_path / "out").config == open_checkpoint(checkpoint(case), config=heads_of(case)).config


def test_metas_embedding_is_joined_along_the_axis_that_the_shapes_show():
    for case, axis in (("llama2-meta-mp2", 1), ("llama3-meta-mp2", 0)):
        pieces = [torch_weights(path)["tok_embeddings.weight"] for path in shard_files(checkpoint(case))]
        assert np.array_equal(original(case)["params.embedding.weight"], np.concatenate(pieces, axis))


@pytest.mark.parametrize(
    ("case", "inner"),
    [
        ("glm-mp4", "80000"),
        ("glm-mp4", "80000/mp_rank_02_model_states.pt"),
        ("sat-llama-mp2", "1"),
        ("sat-glm-mp2", "1/mp_rank_00_model_states.pt"),
        ("llama3-meta-mp2", "consolidated.01.pth"),
        ("glm-hf", "pytorch_model.bin"),
        ("glm-hf", "config.json"),
        ("chatglm2-hf", "pytorch_model-00002-of-00003.bin"),
    ],
)
def test_a_tag_folder_or_a_single_file(case, inner):
    assert_same_bits(stored(checkpoint(case) / inner, **heads_of(case)), original(case))


def test_flat_folders_renamed_files_and_legacy_files(tmp_path):
    flat = shutil.copytree(checkpoint("glm-mp4") / "80000", tmp_path / "flat")
    for path in shard_files(flat):
        rewrite(path, lambda _: None, _use_new_zipfile_serialization=False)
    single = shutil.copy(checkpoint("glm-mp1") / "80000" / "mp_rank_00_model_states.pt", tmp_path / "mine.pt")
    for source in (flat, single):
        assert_same_bits(stored(source, num_heads=8), original("glm-mp1"))


def test_tags_of_a_deepspeed_run():
    folder = checkpoint("glm-zero2")
    for tag, name in ((None, "best"), ("best", "best"), ("200", "200")):
        found = open_checkpoint(folder, config={"num_heads": 4}, tag=tag)
        wanted = torch_weights(folder / name / "mp_rank_00_model_states.pt")["word_embeddings.weight"]
        assert found.tag == name and np.array_equal(found.tensors["params.embedding.weight"].read(), wanted)
        assert any("tracker files disagree" in notice for notice in found.notices) == (tag is None)
    with pytest.raises(JaxmpError, match="Choose one of 200, best"):
        jaxmp.load(folder, tag="300")


@pytest.mark.parametrize(("case", "prefix"), [("glm-mp4", "model."), ("glm-hf", "glm.")])
def test_prefixed_names(case, prefix, tmp_path):
    rename_all(folder := copy_of(case, tmp_path), lambda name: prefix + name)
    assert_same_bits(stored(folder, **heads_of(case)), original(case))


def test_a_glm_task_head_is_imported_and_exported(tmp_path):
    rename_all(folder := copy_of("glm-mp4", tmp_path), lambda name: "model." + name)
    head = torch.nn.ModuleDict({"pool_layer": torch.nn.Linear(64, 64), "multichoice_head": torch.nn.Linear(64, 3)})
    for path in shard_files(folder):
        rewrite(path, lambda weights: weights.update(head.state_dict()))
    data = expected("glm-mp4")
    for token, index in (("cls", 0), ("start", data["attention_mask"])):
        model = jaxmp.load(folder, config={"num_heads": 8, "pool_token": token})
        out = model(data["input_ids"], position_ids=data["position_ids"], prefix_length=data["attention_mask"])
        pooled = torch.tensor(np.asarray(out.last_hidden_state)[np.arange(len(data["logits"])), index])
        assert_close(out.class_logits, head.multichoice_head(head.pool_layer(pooled).tanh()).detach())
    assert_close(out.logits, data["logits"])
    convert(folder, tmp_path / "out", "--num-heads", 8, "--to", "glm", "--mp", 4)
    assert_same_bits(torch_weights(shard_files(tmp_path / "out")[3]), torch_weights(shard_files(folder)[3]))
    assert (
        "no place for params.pooler" in convert(folder, tmp_path / "hf", "--num-heads", 8, "--to", "hf", code=1).output
    )


def test_the_newer_names_of_swiss_army_transformer(tmp_path):
    def newer(name):
        if "gate_proj" in name:
            return f"transformer.layers.{name.split('.')[3]}.mlp.dense_h_to_4h_gate.weight"
        return "transformer.position_embeddings.inv_freq" if "inv_freq" in name else name

    rename_all(folder := copy_of("sat-llama-mp2", tmp_path), newer)
    edit_json(folder / "model_config.json", is_gated_mlp=True, is_rotary_emb=True)
    assert_same_bits(stored(folder), original("sat-llama-mp2"))


def test_grouped_queries_and_a_copied_embedding_in_swiss_army_transformer(tmp_path):
    """The shards are cut by hand from a transformers model, as the format describes."""
    theirs = random_model("llama")
    theirs.resize_token_embeddings(210)
    weights, folder = theirs.state_dict(), tmp_path / "7"
    folder.mkdir()
    for rank in range(2):
        cut = {name: w.chunk(2, int("o_proj" in name or "down" in name))[rank] for name, w in weights.items()}
        shard = {
            "transformer.word_embeddings.weight": weights["model.embed_tokens.weight"],
            "transformer.final_layernorm.weight": weights["model.norm.weight"],
            "mixins.lm.lm_head.weight": cut["lm_head.weight"],
        }
        for index in range(2):
            old, new = f"model.layers.{index}.", f"transformer.layers.{index}."
            shard |= {
                f"{new}{n}_layernorm.weight": weights[f"{old}{n}_layernorm.weight"] for n in ("input", "post_attention")
            }
            shard[new + "attention.query_key_value.weight"] = torch.cat(
                [cut[f"{old}self_attn.{n}_proj.weight"] for n in "qkv"]
            )
            shard[new + "attention.dense.weight"] = cut[old + "self_attn.o_proj.weight"]
            shard[new + "mlp.dense_h_to_4h.weight"] = cut[old + "mlp.up_proj.weight"]
            shard[new + "mlp.dense_4h_to_h.weight"] = cut[old + "mlp.down_proj.weight"]
            shard[f"mixins.mlp.gate_proj.{index}.weight"] = cut[old + "mlp.gate_proj.weight"]
        torch.save({"module": shard}, folder / f"mp_rank_0{rank}_model_states.pt")
    shutil.copy(checkpoint("sat-llama-mp2") / "model_config.json", tmp_path)
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "vocab_size": 210, "inner_hidden_size": 100}
    edit_json(tmp_path / "model_config.json", num_multi_query_heads=2, **sizes)
    ids = random_ids((2, 9), 210)
    assert_close(jaxmp.load(tmp_path)(ids).logits, call(theirs, input_ids=ids).logits)


def test_more_meta_shards_than_key_value_heads(tmp_path):
    folder = copy_of("llama3-meta-mp2", tmp_path)
    (folder / "checklist.chk").unlink()  # the shards are about to change
    halves = [torch.load(path) for path in shard_files(folder)]
    for rank in range(4):
        shard = dict(halves[rank // 2])
        for name, weight in shard.items():
            if weight.ndim == 2 and ".wk." not in name and ".wv." not in name:
                axis = 1 if ".wo." in name or ".w2." in name else 0
                shard[name] = weight.chunk(2, axis)[rank % 2]
        torch.save(shard, folder / f"consolidated.0{rank}.pth")
    assert_same_bits(stored(folder), original("llama3-meta-mp2"))
    edit_json(folder / "params.json", n_kv_heads=4)  # as Meta writes it, counting the copies
    assert_same_bits(stored(folder, num_kv_heads=2), original("llama3-meta-mp2"))
    data = expected("llama3-meta-mp2")
    assert_close(jaxmp.load(folder)(data["input_ids"]).logits, data["logits"])


def test_metas_tokenizer_one_folder_up(tmp_path):
    folder = copy_of("llama2-meta-mp2", tmp_path)
    (folder / "tokenizer.model").rename(tmp_path / "tokenizer.model")
    assert (
        open_checkpoint(folder).tokenizer
        == jaxmp.load_tokenizer(folder)
        == jaxmp.load_tokenizer(checkpoint(folder.name))
    )


def test_chatglm2_with_per_head_rows(tmp_path):
    """`multi_query_attention: false`, made by giving each head its own copy of its group's keys and values."""

    def per_head(weights):
        for name in [name for name in weights if "query_key_value" in name]:
            q, k, v = (part.unflatten(0, (-1, 16)) for part in weights[name].split([64, 32, 32]))
            weights[name] = torch.stack([q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0)], 1).flatten(0, 2)

    for path in shard_files(folder := copy_of("chatglm2-hf", tmp_path)):
        rewrite(path, per_head)
    edit_json(folder / "config.json", multi_query_attention=False)
    data = expected("chatglm2-hf")
    assert_close(jaxmp.load(folder)(data["input_ids"]).logits, data["logits"])


@pytest.mark.parametrize(
    ("name", "ratio", "theta", "factor"),
    [
        ("THUDM/glm-4-9b-chat", 500, 5e6, None),
        ("THUDM/chatglm3-6b-32k", 50, 5e5, None),
        ("THUDM/chatglm2-6b-32k", 16, 1e4, 16),
    ],
)
def test_both_meanings_of_rope_ratio(name, ratio, theta, factor, tmp_path):
    edit_json((folder := copy_of("chatglm2-hf", tmp_path)) / "config.json", _name_or_path=name, rope_ratio=ratio)
    config = open_checkpoint(folder).config
    assert (config.rope_theta, config.rope_scaling and config.rope_scaling.factor) == (theta, factor)


@pytest.fixture
def early_llama(tmp_path):
    """A spring 2023 upload: 33 parts, wrong and blank special tokens, and a [PAD] that the table lacks."""
    convert(checkpoint("llama2-meta-mp2"), tmp_path / "new", "--to", "hf")
    weights = pytest.importorskip("safetensors.torch").load_file(tmp_path / "new" / "model.safetensors")
    weights |= {f"model.layers.{index}.self_attn.rotary_emb.inv_freq": torch.ones(8) for index in range(12)}
    folder = shutil.copytree(tmp_path / "new", tmp_path / "early", ignore=shutil.ignore_patterns("*.safetensors"))
    homes = {name: f"pytorch_model-{index:05d}-of-00033.bin" for index, name in enumerate(weights)}
    for name, file in homes.items():
        torch.save({name: weights[name]}, folder / file)
    for name in ("pytorch_model.bin.index.json", "added_tokens.json", "tokenizer_config.json"):
        (folder / name).write_text("{}")
    edit_json(folder / "pytorch_model.bin.index.json", metadata={"total_size": 1}, weight_map=homes)
    old = ("num_key_value_heads", "rope_theta", "rope_scaling", "max_position_embeddings", "head_dim")
    tokens = {"pad_token_id": -1, "bos_token_id": 0, "eos_token_id": 1}
    edit_json(folder / "config.json", old, architectures=["LLaMAForCausalLM"], max_sequence_length=2048, **tokens)
    edit_json(
        folder / "tokenizer_config.json", bos_token="", eos_token="", unk_token="", tokenizer_class="LLaMATokenizer"
    )
    edit_json(folder / "added_tokens.json", **{"[PAD]": 384})
    assert len(homes) == 33
    return folder


def test_an_added_pad_token_past_the_table(early_llama):
    data = expected("llama2-meta-mp2")
    with pytest.warns(JaxmpWarning, match=r"'\[PAD\]' \(id 384\).*resize_embeddings\(model, 385\)"):
        model = jaxmp.load(early_llama)
    assert (model.config.bos_token_id, model.config.eos_token_id, model.config.pad_token_id) == (1, (2,), None)
    assert_close(model(data["input_ids"]).logits, data["logits"])
    ids = model.tokenizer.encode("a[PAD]")
    assert (ids[0], ids[-1], model.tokenizer.decode(ids)) == (1, 384, "a[PAD]")
    with pytest.raises(JaxmpError, match=r"is id 384 \('\[PAD\]'\).*resize_embeddings\(model, 385\)"):
        model([ids])
    padded = np.pad(data["prompt_ids"], [(0, 0), (3, 0)], constant_values=384)
    out = jaxmp.generate(jaxmp.resize_embeddings(model, 385), padded, attention_mask=padded != 384, max_new_tokens=16)
    assert texts(out) == data["greedy_ids"].tolist()


def test_parts_and_a_head_that_outlived_its_tie(tmp_path):
    theirs = random_model("llama")
    theirs.save_pretrained(tmp_path, max_shard_size="60KB")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    ids = random_ids((2, 9), 210)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(jaxmp.load(tmp_path)(ids).logits, call(theirs, input_ids=ids).logits)


@pytest.mark.parametrize("name", ["llama3-tied", "t5", "gpt2", "bert"])
def test_bin_files_hold_tied_weights_twice(name, tmp_path):
    theirs = random_model(name)
    theirs.save_pretrained(tmp_path)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_bits(stored(tmp_path / "pytorch_model.bin"), stored(tmp_path))


def test_a_small_drift_between_copies_is_a_warning(tmp_path):
    folder = copy_of("llama2-meta-mp2", tmp_path)
    with warnings.catch_warnings(action="error", category=JaxmpWarning):
        stored(folder)

    def drift(weights):
        weights["norm.weight"][(weights["norm.weight"] - 0.75).abs().argmin()] += 2**-7

    (folder / "checklist.chk").unlink()  # or the change would be taken for a damaged download
    rewrite(folder / "consolidated.01.pth", drift)
    with pytest.warns(JaxmpWarning, match=r"drift is 0\.00781, in norm\.weight of consolidated\.01\.pth"):
        weights = stored(folder)
    assert_same_bits(weights, original("llama2-meta-mp2"))


@pytest.mark.parametrize("encoding", [pytest.param("utf-8-sig", marks=pytest.mark.slow), "utf-16"])
@pytest.mark.parametrize("case", ["glm-mp4", "sat-glm-mp2", "llama3-meta-mp2", "chatglm-hf"])
def test_files_saved_on_windows_in_a_folder_with_any_name(case, encoding, tmp_path):
    folder = copy_of(case, tmp_path).rename(tmp_path / "我的 模型 [1] 50%")
    for path in folder.iterdir():
        if path.suffix in (".json", ".txt", ".chk") or path.name == "latest":
            path.write_bytes(f" {path.read_text()} \n\n".replace("\n", "\r\n").encode(encoding))
    out = tmp_path / "输出 #1 [a] 50%"
    convert(folder, out, *flags(case))
    assert_same_bits(stored(out), original(case))


def headers(layout, shapes, settings=None):
    """A checkpoint of a released size, as far as its headers go."""
    tensors = {name: Tensor(shape, np.dtype(np.float16), None) for name, shape in shapes.items()}
    return Shards(layout, REFERENCE, [TensorFile(REFERENCE, tensors)], Settings(settings or {}), [], headers_only=True)


def test_a_released_shape_gives_the_head_count_and_tokens():
    shapes = {
        "word_embeddings.weight": (50048, 4096),
        "transformer.position_embeddings.weight": (1025, 4096),
        "transformer.block_position_embeddings.weight": (1025, 4096),
        "transformer.layers.0.attention.dense.weight": (4096, 4096),
        "transformer.layers.0.mlp.dense_4h_to_h.weight": (4096, 16384),
        "transformer.layers.47.input_layernorm.weight": (4096,),
    }
    shards = headers("megatron", shapes)
    assert jaxmp.models.GLMConfig(**find_dialect(shards).read_config(shards, {})) == jaxmp.models.preset(
        "glm-10b-chinese"
    )


def test_llama_3_2_is_known_by_its_shape():
    settings = {"dim": 2048, "n_layers": 16, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256}
    shapes = {"layers.0.attention.wo.weight": (2048, 2048), "layers.0.feed_forward.w1.weight": (8192, 2048)}
    shards = headers("meta", shapes, settings | {"rope_theta": 5e5, "use_scaled_rope": True})
    assert jaxmp.models.LlamaConfig(**find_dialect(shards).read_config(shards, {})) == jaxmp.models.preset(
        "llama-3.2-1b"
    )
