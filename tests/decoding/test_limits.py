"""What is too large is refused at once, and what takes long can be stopped."""

import gzip
import json
import signal
import sys
import time

import pytest

import jaxmp
from jaxmp import JaxmpError
from jaxmp.data import records
from jaxmp.decoding import decoder
from tests.helpers import TINY_LLAMA, TINY_T5, checkpoint, compilations, random_ids, tiny
from tests.marks import first_is_quick
from tests.processes import MODEL, finish, start, wait_until

# The operating system kills a process that passes the cap on processor time. Memory is read when it ends.
CAPPED = """
import atexit, resource
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
resource.setrlimit(resource.RLIMIT_DATA, (6 * 2**30, 6 * 2**30))
atexit.register(lambda: print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))))
import jaxmp.__main__
"""


def refusal(arguments, folder):
    status, output = finish(start(arguments, folder / "log", devices=1, program=("-c", CAPPED)))
    assert status == 1 and "Traceback" not in output, output
    assert int(output.rpartition("VmHWM:")[2].split()[0]) < 2**20, "more than 1 GiB"
    return output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_requests_past_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    with gzip.open(data := tmp_path / "train.jsonl.gz", "wt", compresslevel=1) as file:
        file.write(json.dumps({"text": "the cat " * 12_500_000}) + "\n")
    said = refusal(["train", "--task", "lm", "--model", MODEL, "--data", data, "--out", tmp_path / "run"], tmp_path)
    assert "line 1, is longer than the limit for one example, 16,777,216 characters" in said

    generate = ["generate", "--model", checkpoint("llama3-meta-mp2"), "a", "--max-new-tokens"]
    assert "the limit is 1,048,576" in refusal([*generate, 10**9], tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 10**7}, "max_new_tokens is 10,000,000, but the limit is 1,048,576"),
        ({"max_new_tokens": 10**6, "num_beams": 2000}, "pass the limit of 1,073,741,824 tokens a prompt"),
        ({"max_new_tokens": 10**6, "num_beams": 100}, "cache would take .* GB, but the limit is the devices' memory"),
    ],
)
def test_generation_past_a_limit_is_refused_before_it_compiles(options, message):
    model = tiny(TINY_T5)
    with compilations() as seen, pytest.raises(JaxmpError, match=message):
        jaxmp.generate(model, random_ids((64, 4)), **options)
    assert not {"jit(_prefill)", "jit(_decode)"} & {each["fun_name"] for each in seen}


@pytest.mark.parametrize(
    ("name", "text", "where"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": "LONG"}\n', "line 2"),
        ("a.json", '[{"a": 1}, {"a": "LONG"}]', "item 2"),
        ("a.source", "a\nLONG\n", "line 2"),
    ],
)
def test_the_limit_is_on_one_example_and_not_on_the_file(name, text, where, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_LINE", 40)
    read = records.read_lines if name == "a.source" else records.read_json_lines
    (path := tmp_path / name).write_text(text.replace("LONG", "x" * 30))
    assert len(list(read(path))) == 2
    path.write_text(text.replace("LONG", "x" * 41))
    with pytest.raises(JaxmpError, match=f"{where}, is longer than the limit"):
        list(read(path))


@pytest.mark.parametrize("options", first_is_quick({"num_beams": 3}, {}, {"do_sample": True}), ids=str)
def test_pauses_change_no_token_and_compile_nothing(options, monkeypatch):
    model, ids = tiny(TINY_LLAMA, "2x3"), random_ids((3, 5))
    options = {"max_new_tokens": 20, "eos_token_id": [], **options}
    monkeypatch.setattr(decoder, "_FEWEST_TOKENS_A_CALL", 100)
    wanted = jaxmp.generate(model, ids, **options)
    monkeypatch.setattr(decoder, "_FEWEST_TOKENS_A_CALL", 3)
    monkeypatch.setattr(decoder, "_SECONDS_A_CALL", 0)
    with compilations() as seen:
        out = jaxmp.generate(model, ids, **options)
    assert not seen and out.ids.tolist() == wanted.ids.tolist() and out.scores.tolist() == wanted.scores.tolist()


@pytest.mark.slow
def test_ctrl_c_ends_a_generation_that_would_take_hours(tmp_path):
    arguments = ["generate", "--model", checkpoint("llama3-meta-mp2"), "a", "--config", "max_positions=2000000"]
    arguments += ["--min-new-tokens", 10**6, "--max-new-tokens", 10**6]
    # A job in the background would ignore the signal.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import jaxmp.__main__"
    process = start(arguments, tmp_path / "log", devices=1, program=("-c", program), JAX_LOG_COMPILES="1")
    assert wait_until(lambda: "compilation of jit(_decode)" in process.log.read_text(), process), finish(process)
    time.sleep(1)  # so that the signal comes while tokens are made
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == 130
