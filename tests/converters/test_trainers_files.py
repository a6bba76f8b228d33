"""Checkpoints as PyTorch's trainers leave them, and as the Hub serves them."""

import fnmatch
import json
import math
import shutil
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.cli.main import main
from jaxmp.converters.fresh import open_config
from jaxmp.converters.layouts import generation
from jaxmp.converters.source import open_checkpoint
from tests.helpers import (
    REFERENCE,
    assert_close,
    assert_same_bits,
    checkpoint,
    convert,
    edit_json,
    random_ids,
    read_json,
    run,
    stored,
)
from tests.oracles import MODELS, call, random_model, torch, transformers


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    random_model("llama3-tied").save_pretrained(folder)
    return folder


def with_config(llama, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(llama / "config.json", folder)
    return folder


@pytest.mark.parametrize(
    "wrap",
    ["_orig_mod.{}".format, "module._orig_mod.{}".format, lambda name: name.replace("mlp.", "mlp._orig_mod.")],
)
def test_the_prefixes_of_wrappers(wrap, llama, tmp_path):
    weights = {wrap(name): value for name, value in random_model("llama3-tied").state_dict().items()}
    torch.save(weights, with_config(llama, tmp_path) / "pytorch_model.bin")
    assert_same_bits(stored(tmp_path), stored(llama))


def test_a_trainers_output_folder_opens_at_its_highest_step(llama, tmp_path, caplog):
    for step in (500, 1000):
        shutil.copytree(llama, tmp_path / f"checkpoint-{step}")
    state = {"best_model_checkpoint": "elsewhere/checkpoint-500"}
    (tmp_path / "checkpoint-1000" / "trainer_state.json").write_text(json.dumps(state))
    assert open_checkpoint(tmp_path).folder.name == "checkpoint-1000" and "the latest save" in caplog.text
    assert [open_checkpoint(tmp_path, tag=tag).folder.name for tag in ("500", "best")] == ["checkpoint-500"] * 2
    with pytest.raises(JaxmpError, match=r"no save '7'. Choose one of 500, 1000"):
        open_checkpoint(tmp_path, tag="7")
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    assert open_checkpoint(tmp_path).folder == tmp_path


def write_zero3(model, folder, ranks):
    """The layout that DeepSpeed's zero_to_fp32.py reads. The norms are frozen, and the rest is in two groups."""

    def slice_of(weight, rank):
        size = math.ceil(weight.numel() / ranks)
        return torch.nn.functional.pad(weight.detach().flatten(), (0, size * ranks - weight.numel())).split(size)[rank]

    weights = dict(model.named_parameters())
    frozen = [name for name in weights if "norm" in name]
    groups = [[name for name in weights if name not in frozen and ("mlp" in name) == kind] for kind in (True, False)]
    folder.mkdir()
    for rank in range(ranks):
        states = {
            "module": OrderedDict((name, torch.empty(0)) for name in model.state_dict()),
            "buffer_names": [],
            "param_shapes": [OrderedDict((name, weights[name].shape) for name in group) for group in groups],
            "frozen_param_shapes": OrderedDict((name, weights[name].shape) for name in frozen),
            "frozen_param_fragments": OrderedDict((name, slice_of(weights[name], rank)) for name in frozen),
            "shared_params": {"lm_head.weight": "model.embed_tokens.weight"},
        }
        torch.save(states, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        flat = [torch.cat([slice_of(weights[name], rank) for name in group]) for group in groups]
        optimizer = {"optimizer_state_dict": {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": flat}}
        torch.save(optimizer, folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def test_zero_3s_empty_tensors_are_refused_and_its_ranks_joined(llama, tmp_path):
    model = random_model("llama3-tied")
    torch.save(
        {name: torch.empty(0) for name in model.state_dict()}, with_config(llama, tmp_path) / "pytorch_model.bin"
    )
    with pytest.raises(JaxmpError, match=r"saved under ZeRO-3.*stage3_gather_16bit_weights_on_model_save"):
        open_checkpoint(tmp_path)
    write_zero3(model, tmp_path / "global_step9", ranks=7)
    (tmp_path / "latest").write_text("global_step9")
    assert_same_bits(stored(tmp_path), stored(llama))
    (tmp_path / "pytorch_model.bin").unlink()
    assert_same_bits(stored(tmp_path), stored(llama))
    (tmp_path / "global_step9" / "bf16_zero_pp_rank_6_mp_rank_00_optim_states.pt").unlink()
    with pytest.raises(JaxmpError, match="is from 7 ZeRO-3 ranks"):
        open_checkpoint(tmp_path)


def test_the_files_that_deepspeed_wrote_are_joined_as_deepspeed_joins_them():
    folder = Path(__file__).with_name("zero3")
    assert_same_bits(stored(folder / "saved"), stored(folder / "joined"))


def test_t5s_dense_act_fn_wins_over_its_feed_forward_proj(tmp_path):
    random_model("t5-v1.1").save_pretrained(tmp_path / "t5")
    edit_json(tmp_path / "t5" / "config.json", dense_act_fn="gelu")
    convert(tmp_path / "t5", tmp_path / "again", "--to", "hf")
    assert open_checkpoint(tmp_path / "t5").config.activation == "gelu"
    edit_json(tmp_path / "t5" / "config.json", dense_act_fn="relu")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "again").dense_act_fn == "gelu"
    inputs = {"input_ids": random_ids((2, 7), 211), "decoder_input_ids": random_ids((2, 7), 211)}
    wanted = call(transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "t5"), **inputs).logits
    assert_close(jaxmp.load(tmp_path / "t5")(**inputs).logits, wanted)


@pytest.mark.parametrize("name", MODELS)
def test_every_field_of_transformers_config_is_sorted(name, tmp_path):
    kind, settings = MODELS[name]
    config = getattr(transformers, kind).config_class(**settings)
    values = {**config.to_dict(), "architectures": [kind]}
    (tmp_path / "config.json").write_text(json.dumps(values))
    with warnings.catch_warnings():
        warnings.simplefilter("error", JaxmpWarning)
        assert open_config(tmp_path / "config.json", {})[0].vocab_size == 211


@pytest.mark.parametrize("config", sorted(REFERENCE.glob("*/checkpoint/config.json")), ids=lambda path: path.parts[-3])
def test_every_field_of_the_original_codes_configs_is_sorted(config):
    with warnings.catch_warnings():
        warnings.simplefilter("error", JaxmpWarning)
        assert open_checkpoint(config.parent, headers_only=True).config.num_layers


def test_an_unknown_field_gets_a_warning_and_one_that_changes_the_result_a_refusal(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "config.json", logit_softcap=30.0)
    with pytest.warns(JaxmpWarning, match="has logit_softcap, which jaxmp does not know"):
        open_checkpoint(folder)
    edit_json(folder / "config.json", partial_rotary_factor=0.5)
    with pytest.raises(JaxmpError, match="sets partial_rotary_factor"):
        open_checkpoint(folder)


def test_every_field_of_the_generation_config_is_sorted(tmp_path):
    known = {*generation.USED, *generation.HARMLESS, *generation.OPTIONS, *generation.UNSUPPORTED}
    assert not transformers.GenerationConfig().to_dict().keys() - known
    (tmp_path / "generation_config.json").write_text('{"use_magic": true}')
    with pytest.warns(JaxmpWarning, match="has use_magic, which jaxmp does not know"):
        generation.read_generation(tmp_path)


def test_generate_names_the_settings_that_it_does_not_apply(tmp_path):
    folder = tmp_path / "model"
    convert(checkpoint("llama2-meta-mp2"), folder, "--to", "hf")
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 1.0, "repetition_penalty": 1.1, "min_p": 0.1}
    settings |= {"typical_p": 0.5, "stop_strings": ["\n\n"]}
    edit_json(folder / "generation_config.json", **settings)
    said = run(main, "generate", "--model", folder, "--max-new-tokens", 1, "--repetition-penalty", 1.2, "a").stderr
    assert r"add --do-sample --temperature 0.6 --min-p 0.1 --stop-strings '\n\n'. " in said
    assert "jaxmp has no option for its typical_p." in said
    assert generation.unapplied_notice({"temperature": 0.6, "eos_token_id": 2, "num_beams": 1}, ()) is None


def test_an_export_keeps_the_generation_config_through_a_checkpoint(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, eos_token_id=[2, 9])
    convert(folder, tmp_path / "converted")
    jaxmp.save(jaxmp.load(tmp_path / "converted"), tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "hf", "--to", "hf")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (exported.do_sample, exported.temperature, exported.eos_token_id) == (True, 0.6, [2, 9])


def test_an_export_to_glm_opens_again_without_its_head_count(tmp_path):
    convert(checkpoint("glm-mp1"), tmp_path / "glm", "--num-heads", 8, "--to", "glm", "--mp", 2)
    assert_same_bits(stored(tmp_path / "glm"), stored(checkpoint("glm-mp1"), num_heads=8))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder OWNER/NAME/REVISION stands for each version of a repository. Downloads go to `tmp_path / "cache"`."""

    def snapshot_download(name, revision, allow_patterns, **_):
        if name == "owner/gated":
            raise OSError("401 Client Error.\n\nCannot access gated repo.\nAccess to model owner/gated is restricted.")
        top, copy = (tmp_path / home / name / (revision or "main") for home in ("hub", "cache"))
        copy.mkdir(parents=True, exist_ok=True)
        for file in filter(lambda path: path.is_file(), top.rglob("*")):
            relative = file.relative_to(top)
            if any(fnmatch.fnmatch(str(relative), pattern) for pattern in allow_patterns):
                (copy / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy / relative)
        return copy

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return tmp_path / "hub" / "owner"


def test_a_revision_and_a_subfolder_are_fetched_and_an_adapter_remembers_them(hub, llama, tmp_path):
    random_model("llama").save_pretrained(hub / "model" / "main")
    shutil.copytree(llama, hub / "model" / "v2")
    shutil.copytree(llama, hub / "model" / "v3" / "text")
    for index, where in enumerate([{"revision": "v2"}, {"revision": "v3", "subfolder": "text"}]):
        model = jaxmp.add_lora(jaxmp.load("owner/model", **where))
        assert model.config.tie_embeddings
        jaxmp.save(model, tmp_path / str(index), adapter_only=True)
        assert stored(tmp_path / str(index)).keys() > stored(llama).keys()
    convert(tmp_path / "0", tmp_path / "peft", "--to", "peft")
    assert read_json(tmp_path / "peft" / "adapter_config.json")["revision"] == "v2"
    assert open_checkpoint(tmp_path / "peft").config.tie_embeddings
    assert "Wrote" in convert("owner/model", tmp_path / "out", "--revision", "v3", "--subfolder", "text").stdout
    assert "no revisions" in convert(llama, tmp_path / "no", "--revision", "v2", code=1).stderr


def test_the_hubs_refusals_come_before_any_weight(hub, llama, tmp_path):
    edit_json(shutil.copytree(llama, hub / "mamba" / "main") / "config.json", model_type="mamba")
    with pytest.raises(JaxmpError, match=r"Unknown architecture.*'mamba'"):
        jaxmp.load("owner/mamba")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    with pytest.raises(FileNotFoundError, match="Access to model owner/gated is restricted"):
        jaxmp.load("owner/gated")


@pytest.mark.parametrize("url", ["az://bucket/run", "s3:/bucket/run", "ftp://host/run"])
def test_a_url_is_refused_before_any_work(url, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = ["train", "--task", "lm", "--model", "absent", "--data", llama / "config.json", "--mesh", "model=1"]
    for result in (convert(llama, url, code=1), run(main, *job, "--out", url, code=1)):
        assert f"{url} is a URL" in result.stderr
    with pytest.raises(JaxmpError, match="is a URL"):
        jaxmp.save(jaxmp.load(llama), url)
    assert not list(tmp_path.iterdir())
