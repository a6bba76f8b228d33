import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxmp
from jaxmp.cli.devices import offer_cpu_devices
from jaxmp.cli.main import main
from jaxmp.converters.files.views import View
from tests.helpers import (
    GLM_TOKENIZER,
    REFERENCE,
    assert_close,
    checkpoint,
    convert,
    expected,
    mesh,
    read_json,
    run,
    snapshot,
)


def script(name, *arguments, **variables):
    """The installed command, in a process that has none of the tests' settings."""
    environment = {
        key: value for key, value in os.environ.items() if key not in ("JAX_NUM_CPU_DEVICES", "PJRT_NPROC", "XLA_FLAGS")
    }
    command = [Path(sys.executable).with_name(name), *arguments]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment | {"JAX_PLATFORMS": "cpu", **variables}
    )


def test_converting_shows_progress_a_summary_and_notices(tmp_path):
    result = script("convert_torch_ckpt", checkpoint("glm-mp4"), tmp_path / "out", "--num-heads", "8")
    assert result.returncode == 0
    assert all(line.startswith("Converting") for line in result.stderr.split("\n") if line) and "100%" in result.stderr
    for text in ("THUDM/GLM", "4 shards", "num_heads=8", "132,992 parameters in float16", "Notice:    No tokenizer"):
        assert text in result.stdout


def test_a_dry_run_reads_and_writes_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(View, "read", None)
    result = convert(checkpoint("llama3-meta-mp2"), tmp_path / "out", "--dry-run", "--json")
    summary = json.loads(result.stdout)
    assert (summary["layout"], summary["split"], summary["config"]["num_kv_heads"]) == ("Meta LLaMA", 2, 2)
    assert summary["bytes"] == 2 * summary["parameters"] and not os.listdir(tmp_path)
    assert "--num-heads" in convert(checkpoint("glm-mp4"), "--dry-run", code=1).output


def test_an_existing_destination(tmp_path):
    convert(checkpoint("glm-hf"), tmp_path)
    before = snapshot(tmp_path)
    assert "--overwrite" in convert(checkpoint("llama2-meta-mp2"), tmp_path, code=1).output
    assert snapshot(tmp_path) == before
    convert(checkpoint("llama2-meta-mp2"), tmp_path, "--overwrite")
    assert jaxmp.load_tokenizer(tmp_path).settings.family == "llama"


@pytest.mark.slow
def test_generate_continues_a_prompt_on_a_mesh_and_keeps_its_compilation(tmp_path):
    case = "llama3-meta-mp2"
    prompt = read_json(REFERENCE / case / "case.json")["prompt_text"]
    wanted = jaxmp.load_tokenizer(checkpoint(case)).decode(expected(case)["greedy_ids"][0], skip_special_tokens=True)

    def generate(**variables):
        flags = "--model", checkpoint(case), "--prompt", prompt, "--max-new-tokens", "16", "--mesh", "data=2,model=3"
        variables |= {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": str(tmp_path)}
        result = script("jaxmp", "generate", *flags, **variables)
        assert result.stdout == wanted.replace("\r", "\n") + "\n"
        return result.stderr

    assert generate() == "" and (tmp_path / "jaxmp" / "compiled").stat().st_mode & 0o077 == 0
    said = generate(JAX_LOG_COMPILES="1")
    assert "cache hit for 'jit__decode'" in said and not re.search(r"^[EW]\d{4} ", said, re.MULTILINE)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="concerns CPU devices")
def test_cpu_devices_get_threads_for_their_collectives(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC")
    mesh("1x8")
    offer_cpu_devices(8)
    assert int(os.environ["PJRT_NPROC"]) >= 32


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_command_exits_with_its_signals_status(number, status, monkeypatch):
    monkeypatch.setattr("jaxmp.cli.prompting.open_mesh", lambda *_: signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        run(main, "generate", "--model", checkpoint("glm-hf"), "a", code=status)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.slow
def test_a_mesh_too_large_for_the_cpu_devices_that_a_command_makes():
    result = script("jaxmp", "generate", "--model", checkpoint("glm-hf"), "--mesh", "model=64", "a")
    assert result.returncode == 1 and "at most 16 CPU devices" in result.stderr


def test_generate_fills_blanks_from_standard_input():
    source = ["--model", checkpoint("glm-mp4"), "--num-heads", 8, "--tokenizer", GLM_TOKENIZER]
    result = run(main, "generate", *source, "--max-new-tokens", 6, "--json", input="小猫在[MASK]上晒太阳。\r\n")
    filled = jaxmp.load_tokenizer(GLM_TOKENIZER).decode([125, 232, 87, 87, 338, 87, 344, 344, 199, 111, 116, 212])
    assert json.loads(result.stdout) == {"results": [{"prompt": "小猫在[MASK]上晒太阳。", "text": filled}]}


def test_generate_chats_with_a_chat_model():
    model = jaxmp.load(checkpoint("chatglm2-hf"))
    ids = read_json(REFERENCE / "chatglm2-hf" / "case.json")["tokenizer"]["chat_example"]["ids"]
    out = jaxmp.generate(model, [ids], max_new_tokens=8)
    result = run(main, "generate", "--model", checkpoint("chatglm2-hf"), "Hello world", "--max-new-tokens", 8, "--json")
    assert json.loads(result.stdout)["results"][0]["text"] == model.tokenizer.decode(out.ids[0, : out.lengths[0]], True)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--mesh", "data=4,model=8"], 1, "needs 32 devices"),
        (["--mesh", "tensor=2"], 1, "Unknown mesh axis 'tensor'"),
        (["--mesh", "2x4"], 1, "such as data=2,model=4"),
        (["--model", "/no/such/folder"], 1, "/no/such/folder does not exist"),
        (["--model", REFERENCE], 1, "not a checkpoint in a known layout"),
        (["--model", checkpoint("sat-glm-mp2")], 1, "has no tokenizer"),
        (["--num-beams", 0], 1, "num_beams must be"),
        (["--max-new-tokens", 100], 1, "the model has 65 positions"),
        (["--chat"], 1, "no chat template"),
        (["--num-beam", 2], 2, "No such option"),
    ],
)
def test_mistakes_print_no_traceback(arguments, code, message):
    result = run(main, "generate", "--model", checkpoint("glm-hf"), "--prompt", "a", *arguments, code=code)
    assert re.search(message, result.stderr), result.output


@pytest.mark.slow
def test_the_offline_demo():
    mesh("2x2")
    result = script("jaxmp", "demo", "--offline", "--json")
    report = json.loads(result.stdout)
    assert "Using 4 CPU devices as the mesh data=2,model=2" in result.stderr
    assert_close(report["losses"][:3], report["one_device_losses"], atol=1e-3)
    assert report["after"][1] == "The mesh changes speed, memory and rounding, and nothing else." != report["before"][1]
