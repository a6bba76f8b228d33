"""Each fault gets a message that names the file or tensor and the cause, and nothing is written or changed."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.converters.helpers import flags
from tests.helpers import checkpoint, convert, copy_of, edit_json, read_json, snapshot
from tests.oracles import rewrite, torch

RANK = "80000/mp_rank_0{}_model_states.pt".format
INDEX, PART = "pytorch_model.bin.index.json", "pytorch_model-0000{}-of-00003.bin".format
NORM = "transformer.final_layernorm.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def copy(source, target):
    return lambda folder: shutil.copy(folder / source, folder / target)


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def edit(name, *drop, **changes):
    return lambda folder: edit_json(folder / name, drop, **changes)


def change(name, tensor, new):
    """Replace a tensor by `new(old)`, or drop it if that is None."""

    def apply(weights):
        if (value := new(weights.pop(tensor, None))) is not None:
            weights[tensor] = value

    return lambda folder: rewrite(folder / name, apply)


def point_index_at(target):
    def apply(folder):
        homes = read_json(folder / INDEX)["weight_map"]
        edit_json(folder / INDEX, weight_map={n: target if home == PART(1) else home for n, home in homes.items()})

    return apply


def zero_3(folder):
    (folder / RANK(0)).rename(folder / "80000" / "zero_pp_rank_0_mp_rank_00_model_states.pt")


def other_iteration(folder):
    contents = torch.load(folder / RANK(2), weights_only=False, map_location="cpu")
    torch.save(contents | {"iteration": 70000}, folder / RANK(2))


FAULTS = {
    "a middle shard is missing": ("glm-mp4", remove(RANK(1)), "mp_rank_01_model_states.pt is missing"),
    "the last shard is missing": ("glm-mp4", remove(RANK(3)), "mp_rank_03_model_states.pt is missing.*4 shards"),
    "Meta's last shard is missing": (
        "llama2-meta-mp2",
        remove("consolidated.01.pth"),
        "consolidated.01.pth is missing",
    ),
    "SAT's last shard is missing": ("sat-llama-mp2", remove("1/mp_rank_01_model_states.pt"), "mp_rank_01.* is missing"),
    "a part is missing": ("chatglm2-hf", remove(PART(2)), "00002-of-00003.bin is missing"),
    "the index is missing": ("chatglm2-hf", remove(INDEX), "index.json is missing"),
    "the config is missing": ("glm-hf", remove("config.json"), "config.json is missing"),
    "the weights are missing": ("glm-hf", remove("pytorch_model.bin"), "config.json has no weight files"),
    "a shard is duplicated": ("glm-mp4", copy(RANK(0), RANK(2)), "mp_rank_02.* is a duplicate of mp_rank_00"),
    "Meta's is duplicated": (
        "llama3-meta-mp2",
        copy("consolidated.00.pth", "consolidated.01.pth"),
        "01.pth is a duplicate",
    ),
    "a shard too many": ("glm-mp4", copy(RANK(0), RANK(4)), "mp_rank_04.* is one shard too many"),
    "a part is duplicated": ("chatglm2-hf", copy(PART(1), PART(2)), "missing from .*00002-of-00003.bin.*duplicate"),
    "a shard is cut": ("glm-mp4", lambda f: os.truncate(f / RANK(2), 50000), "mp_rank_02.* is cut short"),
    "a shard is empty": ("glm-mp4", write(RANK(2), b""), "mp_rank_02.*it is empty"),
    "a shard of another size": (
        "glm-mp4",
        copy(checkpoint("glm-mp1") / RANK(0), RANK(1)),
        "mp_rank_01.*not from one checkpoint",
    ),
    "a shard of another run": (
        "glm-mp4",
        change(RANK(3), NORM, lambda w: w + 0.5),
        f"{NORM} .*mp_rank_03.*by up to 0.5.*mixed up",
    ),
    "a shard of another step": ("glm-mp4", other_iteration, "mp_rank_02.* is from iteration 70000"),
    "an LFS pointer": (
        "glm-hf",
        write("pytorch_model.bin", POINTER),
        "pytorch_model.bin is a Git LFS pointer.*git lfs pull",
    ),
    "a tokenizer's LFS pointer": (
        "glm-hf",
        write("cog-pretrain.model", POINTER),
        "cog-pretrain.model is a Git LFS pointer",
    ),
    "a damaged tokenizer": ("glm-hf", write("cog-pretrain.model", b"\n\xff"), "cog-pretrain.model cannot be read"),
    "an added token's id": ("glm-hf", edit("added_tokens.json", x=None), "added_tokens.json gives 'x' the id None"),
    "a web page": ("glm-hf", write("pytorch_model.bin", b"<!DOCTYPE html>"), "pytorch_model.bin.*does not start like"),
    "a checklist names a further shard": (
        "llama3-meta-mp2",
        write("checklist.chk", b"0" * 32 + b"  consolidated.02.pth\n"),
        "consolidated.02.pth is missing: checklist.chk lists it",
    ),
    "a web page for a checklist": ("llama3-meta-mp2", write("checklist.chk", b"<html>"), "checklist.chk, line 1"),
    "a tokenizer fails the shards' checklist": (
        "llama3-meta-mp2",
        write("tokenizer.model", b"x"),
        "tokenizer.model does not match its MD5 sum in checklist.chk",
    ),
    "a weight is missing": ("glm-mp1", change(RANK(0), NORM, lambda _: None), f"missing: {NORM}"),
    "one shard lacks a weight": (
        "glm-mp4",
        change(RANK(1), NORM, lambda _: None),
        f"{NORM} .*missing from .*mp_rank_01",
    ),
    "a weight is left over": (
        "glm-mp1",
        change(RANK(0), "extra.weight", lambda _: torch.ones(2)),
        "left over: extra.weight",
    ),
    "layers are left over": ("glm-hf", edit("config.json", num_layers=1), "left over: transformer.layers.1."),
    "a wrong shape": (
        "glm-mp1",
        change(RANK(0), NORM, lambda w: w[:63]),
        rf"{NORM} has the wrong shape.*\(63,\).*\(64,\)",
    ),
    "a wrong config": ("llama3-meta-mp2", edit("params.json", n_kv_heads=4), "wk.weight has the wrong shape"),
    "a tied copy differs": (
        "chatglm-hf",
        change("pytorch_model-00004-of-00004.bin", "lm_head.weight", lambda w: w + 1),
        "lm_head.weight .* differs",
    ),
    "P-tuning": ("glm-mp1", change(RANK(0), "prompt_spell.w", lambda _: torch.ones(2)), "P-tuning.*prompt_spell"),
    "int8 weights": ("glm-mp1", change(RANK(0), NORM, lambda w: w.to(torch.int8)), f"{NORM} .* is int8: quantised"),
    "fp8 weights": (
        "glm-mp1",
        change(RANK(0), NORM, lambda w: w.to(torch.float8_e4m3fn)),
        "is float8_e4m3fn: quantised",
    ),
    "a quantised config": (
        "chatglm2-hf",
        edit("config.json", quantization_args={"bits": 4}),
        "quantised: .*quantization_args",
    ),
    "Meta's FP8": ("llama3-meta-mp2", write("fp8_scales_0.pt", b""), "fp8_scales_0.pt .* quantised"),
    "ZeRO-3": ("glm-mp1", zero_3, "zero_pp_rank_0_mp_rank_00_model_states.pt is a ZeRO-3 file.*zero_to_fp32.py"),
    "another architecture": ("glm-hf", edit("config.json", model_type="mamba"), "Unknown architecture.*'mamba'.*LLaMA"),
    "other maths": (
        "sat-glm-mp2",
        edit("model_config.json", layernorm_order="sandwich"),
        "layernorm_order to 'sandwich'",
    ),
    "a setting is missing": ("llama2-meta-mp2", edit("params.json", "n_heads"), "params.json lacks 'n_heads'"),
    "a setting is text": ("llama2-meta-mp2", edit("params.json", dim="64"), "'dim' in .*params.json"),
    "a huge setting": ("glm-hf", edit("config.json", num_layers=10**9), "1000000000 layers"),
    "broken JSON": ("glm-hf", write("config.json", b'{"a": 1,}'), "config.json is not valid JSON.*line 1"),
    "an index leads out": ("chatglm2-hf", point_index_at("../x.bin"), r"index.json names '\.\./x.bin'.*outside"),
    "an absolute index": ("chatglm2-hf", point_index_at(str(checkpoint("chatglm2-hf") / PART(1))), "outside"),
    "a tracker leads out": ("glm130b-sat-mp2", write("latest", b"../other"), r"latest names '\.\./other'.*outside"),
    "an empty tracker": ("glm130b-sat-mp2", write("latest", b"\n"), "latest is empty.*49300"),
    "a stale tracker": ("glm130b-sat-mp2", write("latest", b"50000"), "names the tag '50000'.*Choose one of 49300"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault(fault, tmp_path):
    case, damage, message = FAULTS[fault]
    damage(folder := copy_of(case, tmp_path))
    before = snapshot(tmp_path)
    output = convert(folder, tmp_path / "out", *flags(case), code=1).output
    assert re.search(message, output), output
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "number of attention heads is not stored.*--num-heads"),
        (["--num-heads", 7], "64 cannot be cut into 7 heads"),
        (["--num-heads", 2], "2 heads cannot have been split over 4 shards"),
        (["--config", "num_head=8"], "Did you mean 'num_heads'"),
        (["--num-heads", 8, "--mp", 2], "--mp needs --to"),
        (["--num-heads", 8, "--tokenizer", "/no/such/file"], "/no/such/file does not exist"),
    ],
)
def test_wrong_options(arguments, message, tmp_path):
    output = convert(checkpoint("glm-mp4"), tmp_path / "out", *arguments, code=1).output
    assert re.search(message, output), output
    assert not os.listdir(tmp_path)


def test_the_source_is_never_the_destination(tmp_path):
    folder = copy_of("glm-mp1", tmp_path)
    before = snapshot(tmp_path)
    for source, target in [
        (folder, folder),
        (folder, tmp_path),
        (folder, folder / "80000"),
        (folder / RANK(0), folder),
    ]:
        assert "would replace the source" in convert(source, target, "--num-heads", 8, "--overwrite", code=1).output
    assert snapshot(tmp_path) == before


def test_a_cast_that_overflows(tmp_path):
    folder = copy_of("llama2-meta-mp2", tmp_path)
    (folder / "checklist.chk").unlink()  # the shards are about to change
    for rank in range(2):
        change(f"consolidated.0{rank}.pth", "norm.weight", lambda w: w * 1e6)(folder)
    assert "params.norm.weight holds" in convert(folder, tmp_path / "out", "--dtype", "float16", code=1).output
    assert os.listdir(tmp_path) == [folder.name]


@pytest.mark.slow
@pytest.mark.parametrize("target", [[], ["--to", "meta"]], ids=str)
def test_a_disk_that_fills_while_writing(target, tmp_path):
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000));"
        "from jaxmp.cli.convert import main; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, checkpoint("llama2-meta-mp2"), tmp_path / "out", *target],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1 and f"Cannot write {tmp_path / 'out'}: the disk is full" in result.stderr
    assert "Traceback" not in result.stderr and not os.listdir(tmp_path)


def test_a_disk_that_is_too_small(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "the disk is full" in convert(checkpoint("glm-hf"), tmp_path / "out", code=1).output
    assert not os.listdir(tmp_path)
