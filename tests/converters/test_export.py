"""Exports equal the files that the original code wrote, and open in PyTorch and transformers."""

import re

import pytest

import jaxmp
from jaxmp.converters.layouts import hub
from jaxmp.converters.names.llama_meta import MetaLlama
from jaxmp.converters.source import open_checkpoint
from tests.converters.helpers import flags
from tests.helpers import (
    GLM_TOKENIZER,
    REFERENCE,
    TINY_LLAMA,
    assert_close,
    assert_same_bits,
    checkpoint,
    convert,
    expected,
    heads_of,
    read_json,
    stored,
    tiny,
)
from tests.oracles import call, to_numpy, torch, torch_weights, transformers

safetensors = pytest.importorskip("safetensors.torch")


def weight_files(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*.pt*"))


@pytest.mark.parametrize(
    ("case", "target", "split", "like"),
    [
        ("glm-mp1", "glm", 4, "glm-mp4"),
        ("glm-mp4", "glm", 1, "glm-mp1"),
        ("llama2-meta-mp2", "meta", 2, None),
        ("llama3-meta-mp2", "meta", 2, None),
        ("sat-glm-mp2", "sat", 2, None),
        ("sat-llama-mp2", "sat", 2, None),
        ("glm130b-sat-mp2", "sat", 2, None),
    ],
)
@pytest.mark.parametrize(
    "direct", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["in one call", "through Orbax"]
)
def test_shards_equal_the_originals(case, target, split, like, direct, tmp_path):
    source, theirs, ours = checkpoint(case), checkpoint(like or case), tmp_path / "out"
    if direct:
        convert(source, ours, "--to", target, "--mp", split, *flags(case))
    else:
        convert(source, tmp_path / "orbax", *flags(case))
        convert(tmp_path / "orbax", ours, "--to", target, "--mp", split)
    assert weight_files(ours) == weight_files(theirs)
    for file in weight_files(ours):
        assert_same_bits(torch_weights(ours / file, weights_only=True), torch_weights(theirs / file))
    for tracker in theirs.glob("latest*"):
        assert (ours / tracker.name).read_text() == tracker.read_text().strip()
    configs = [open_checkpoint(folder, config=heads_of(case)).config for folder in (ours, theirs)]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("case", ["glm-hf", "chatglm-hf"])
def test_remote_code_folders_keep_their_names(case, tmp_path):
    convert(checkpoint(case), tmp_path / "out", "--to", "hf")
    ours = {name: to_numpy(w) for name, w in safetensors.load_file(tmp_path / "out" / "model.safetensors").items()}
    assert_same_bits(ours, {n: w for path in checkpoint(case).glob("*.bin") for n, w in torch_weights(path).items()})
    again, first = open_checkpoint(tmp_path / "out"), open_checkpoint(checkpoint(case))
    assert again.config == first.config and again.tokenizer.encode("a [MASK]") == first.tokenizer.encode("a [MASK]")


@pytest.mark.parametrize("case", ["llama2-meta-mp2", "llama3-meta-mp2", "sat-llama-mp2", "chatglm2-hf"])
def test_an_export_gives_the_reference_logits_in_transformers(case, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "PART_BYTES", 100_000)
    convert(checkpoint(case), tmp_path / "out", "--to", "hf")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    data = expected(case)
    inputs = {name: data[name] for name in ("input_ids", "position_ids") if name in data}
    assert_close(call(model, **inputs).logits, data["logits"])
    assert_same_bits(stored(tmp_path / "out"), stored(checkpoint(case)))


@pytest.mark.parametrize("case", ["llama2-meta-mp2", "llama3-meta-mp2"])
def test_metas_tokenizers_open_in_transformers(case, tmp_path):
    convert(checkpoint(case), tmp_path / "out", "--to", "hf")
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), jaxmp.load_tokenizer(tmp_path / "out")
    original = jaxmp.load_tokenizer(checkpoint(case))
    for example in read_json(REFERENCE / case / "case.json")["tokenizer"]["examples"]:
        assert ours.encode(example["text"]) == example["ids"]
        # transformers does not add SentencePiece's opening space to a text that has one.
        assert theirs.encode(example["text"]) == example["ids"] or example["text"].startswith(" ")
    chat = [{"role": role, "content": f"the {role} writes"} for role in ("system", "user", "assistant", "user")]
    assert theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == original.encode_chat(chat)
    assert ours.encode_chat(chat) == original.encode_chat(chat)


@pytest.mark.parametrize(("case", "targets"), [("glm-mp1", ["sat", "glm"]), ("llama2-meta-mp2", ["sat", "hf", "meta"])])
def test_a_tour_of_the_layouts_changes_nothing(case, targets, tmp_path):
    source = checkpoint(case)
    tokenizer = GLM_TOKENIZER if case == "glm-mp1" else None
    first = open_checkpoint(source, config=heads_of(case), tokenizer=tokenizer)
    tokenizer_flags = ["--tokenizer", tokenizer] if tokenizer else []
    for target in targets:
        split = 1 if target == "hf" else 4
        convert(source, tmp_path / target, "--to", target, "--mp", split, *flags(case), *tokenizer_flags)
        source = tmp_path / target
        tokenizer_flags = []  # from here on, it travels with the weights
    assert_same_bits(stored(source, **heads_of(case)), stored(checkpoint(case), **heads_of(case)))
    assert jaxmp.load_tokenizer(source).encode("a [gMASK] b") == first.tokenizer.encode("a [gMASK] b")


@pytest.mark.parametrize("mlp_size", [20, 128, 131, 300])
def test_metas_formula_gives_the_mlp_width(mlp_size):
    settings = MetaLlama().write_config(TINY_LLAMA.replace(mlp_size=mlp_size), 1)
    width = int(settings.get("ffn_dim_multiplier", 1) * int(2 * 4 * settings["dim"] / 3))
    assert settings["multiple_of"] * ((width + settings["multiple_of"] - 1) // settings["multiple_of"]) == mlp_size


@pytest.mark.parametrize(
    ("case", "arguments", "message"),
    [
        ("glm-mp1", ["--to", "glm", "--mp", 3], "8 heads and 256 MLP units do not divide by 3. Use --mp 1, 2, 4, 8"),
        ("llama3-meta-mp2", ["--to", "meta", "--mp", 4], "2 key/value heads do not divide by 4. Use --mp 1, 2"),
        ("llama3-meta-mp2", ["--to", "sat"], "always has rope_theta=10000.0"),
        ("llama3-meta-mp2", ["--to", "glm"], "Use --to hf or meta or sat"),
        ("glm-mp1", ["--to", "hf", "--mp", 2], "not split by rank"),
    ],
)
def test_what_a_target_cannot_hold_is_refused(case, arguments, message, tmp_path):
    output = convert(checkpoint(case), tmp_path / "out", *arguments, *flags(case), code=1).output
    assert re.search(message, output), output
    assert not list(tmp_path.iterdir())


def test_a_change_of_gelu_is_announced(tmp_path):
    output = convert(checkpoint("glm-mp1"), tmp_path / "out", "--num-heads", 8, "--to", "hf").output
    assert "--config activation=gelu_tanh" in output


def test_a_saved_model_exports_in_another_dtype(tmp_path):
    model, ids = tiny(TINY_LLAMA, "1x8"), expected("llama2-meta-mp2")["input_ids"] % 251
    jaxmp.save(model, tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "out", "--to", "hf", "--dtype", "bfloat16")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert theirs.dtype == torch.bfloat16
    rounded = jaxmp.load(tmp_path / "saved", param_dtype="bfloat16")
    assert_close(call(theirs.float(), input_ids=ids).logits, rounded(ids).logits)
