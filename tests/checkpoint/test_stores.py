"""Checkpoints and runs on S3, against a server on loopback."""

import itertools
import json
import socket
import uuid

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxmp
from jaxmp import AdamW, JaxmpError
from jaxmp.checkpoint import remote
from jaxmp.checkpoint.fetching import fetched
from jaxmp.cli.main import main
from jaxmp.converters.fresh import open_config
from jaxmp.converters.source import open_checkpoint
from jaxmp.errors import DamagedCheckpoint
from jaxmp.internals import store_client
from jaxmp.nn.provenance import sources_of
from jaxmp.stores import objects
from tests.helpers import (
    TINY_LLAMA,
    arrays,
    assert_close,
    assert_same_bits,
    checkpoint,
    convert,
    logged,
    mesh,
    random_ids,
    run,
    share,
    tiny,
    with_random_adapters,
)
from tests.processes import finish, free_address, lm_job, start, start_two, wait_until
from tests.small_run import Small, losses, trainer

pytest.importorskip("moto")
LLAMA = checkpoint("llama2-meta-mp2")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    import boto3

    address = free_address()
    host, port = address.split(":")
    server = start(["-H", host, "-p", port], tmp_path_factory.mktemp("s3") / "log", program=("-m", "moto.server"))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    settings = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_DEFAULT_REGION": "us-east-1"}
    settings |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    try:
        assert wait_until(is_listening, server), finish(server)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(name, value)
            yield boto3.client("s3")
    finally:
        server.kill()
        server.wait()


class Bucket:
    """Seen through another client than jaxmp's."""

    def __init__(self, client):
        self.client, self.name = client, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def keys(self, prefix=""):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return {entry["Key"].removeprefix(prefix) for entry in listed}

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def copy_to(self, prefix, folder):
        for key in self.keys(prefix):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.read(prefix + key))
        return folder

    def saved_steps(self):
        return {key.split("/")[0] for key in self.keys("run/checkpoints/")}

    def rows(self):
        return [json.loads(line) for line in self.read("run/metrics.jsonl").splitlines()]


@pytest.fixture
def bucket(client, tmp_path, monkeypatch):
    (empty := tmp_path / "current").mkdir()
    monkeypatch.chdir(empty)
    yield Bucket(client)
    assert not list(empty.iterdir())


def test_a_checkpoint_opens_on_another_mesh_and_as_a_copy_in_stock_orbax(bucket, tmp_path, capfd, caplog):
    model = jaxmp.load(LLAMA, mesh=mesh("1x2"))
    jaxmp.save(model, f"{bucket.url}/m")
    loaded = jaxmp.load(f"{bucket.url}/m/jaxmp.json", mesh=mesh("1x4"))
    assert ".aws" not in capfd.readouterr().err and "merge" not in caplog.text
    assert_same_bits(arrays(loaded), arrays(model))
    assert share(loaded.layers.block.mlp.up.weight[...]) == 1 / 4
    assert loaded.tokenizer == model.tokenizer == jaxmp.load_tokenizer(f"{bucket.url}/m")
    assert not list(sources_of(loaded).base[0].rglob("d/*"))  # the arrays were read in place

    copy = bucket.copy_to("m/", tmp_path / "copy")
    assert_same_bits(arrays(jaxmp.load(copy)), arrays(model))
    stock = ocp.PyTreeCheckpointer().restore(copy)
    assert np.array_equal(stock["params"]["norm"]["weight"], model.norm.weight[...])


def test_overwriting_replaces_only_the_checkpoint(bucket):
    url, first, second = f"{bucket.url}/m", jaxmp.init(Small, seed=1), jaxmp.init(Small, seed=2)
    jaxmp.save(first, url)
    old_data = {key for key in bucket.keys("m/") if "d/" in key}
    bucket.write("m/d/thesis.tex", b"mine")
    bucket.write("m2/other", b"mine")
    with pytest.raises(FileExistsError, match=f"^{url} already exists"):
        jaxmp.save(second, url)
    with pytest.raises(FileExistsError, match="holds no jaxmp checkpoint"):
        jaxmp.save(second, f"{url}2", overwrite=True)
    jaxmp.save(second, url, overwrite=True)
    assert_same_bits(arrays(jaxmp.restore(Small, url)), arrays(second))
    assert bucket.read("m/d/thesis.tex") == bucket.read("m2/other") == b"mine"
    assert old_data and not old_data & bucket.keys("m/") and not bucket.keys("m/.")


@pytest.mark.slow
@pytest.mark.parametrize("replaces", [False, True])
def test_a_save_that_is_cut_off_at_any_request_loses_nothing(replaces, bucket, monkeypatch):
    old, new, next_one = (jaxmp.init(Small, seed=seed) for seed in range(3))
    outcomes = set()

    def opened(url):
        try:
            return arrays(jaxmp.restore(Small, url))
        except JaxmpError as error:
            assert f"is whole: open {url}/.replacement" in str(error)
            outcomes.add("set aside")
            return opened(f"{url}/.replacement")

    for allowed in itertools.count(0, 2 if replaces else 1):
        url, count = f"{bucket.url}/{allowed}", itertools.count()
        if replaces:
            jaxmp.save(old, url)

        def until_cut(request, count=count, allowed=allowed):
            def wrapped(*arguments):
                if next(count) >= allowed:
                    raise OSError("cut off")
                return request(*arguments)

            return wrapped

        with monkeypatch.context() as patch:
            for name in ("write", "upload", "copy", "delete"):
                patch.setattr(objects, name, until_cut(getattr(objects, name)))
            try:
                jaxmp.save(new, url, overwrite=True)
                break
            except OSError as error:
                assert "cut off" in str(error)
        try:
            found = opened(url)
            is_new = all(np.array_equal(value, arrays(new)[path]) for path, value in found.items())
            assert_same_bits(found, arrays(new if is_new else old))
            outcomes.add("new" if is_new else "old")
        except FileNotFoundError:
            outcomes.add("absent")
        jaxmp.save(next_one, url, overwrite=True)
        assert_same_bits(opened(url), arrays(next_one))
        assert not bucket.keys(f"{allowed}/.")
    assert outcomes == ({"old", "set aside", "new"} if replaces else {"absent", "new"})


def test_a_flipped_bit_is_refused(bucket):
    jaxmp.save(tiny(TINY_LLAMA), f"{bucket.url}/m")
    key = max((f"m/{key}" for key in bucket.keys("m/") if "d/" in key), key=lambda key: len(bucket.read(key)))
    data = bytearray(bucket.read(key))
    data[len(data) // 2] ^= 1
    bucket.write(key, bytes(data))
    with pytest.raises(DamagedCheckpoint, match=f"checkpoint {bucket.url}/m is damaged"):
        jaxmp.load(f"{bucket.url}/m")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmp.JaxmpWarning")
def test_a_run_resumes_with_its_curve_and_prunes(bucket):
    url = f"{bucket.url}/run"
    (plain := trainer(None, steps=6)).fit()
    trainer(url, steps=4, keep=1, save_interval=2).fit()
    assert bucket.saved_steps() == {"4"}
    with pytest.raises(JaxmpError, match=f"^{url} holds a run with"):
        trainer(url, steps=6, seed=5).fit()
    with pytest.raises(JaxmpError, match=r"diverged.*checkpoint of step 4"):
        trainer(url, steps=30, keep=1, save_interval=1, optimizer=AdamW(1e4)).fit()
    assert {name for name in bucket.saved_steps() if name.isdecimal()} == {"4"}
    (resumed := trainer(url, steps=6)).fit()
    assert losses(bucket.rows()) == losses(plain.history)
    assert_same_bits(arrays(jaxmp.restore(Small, url)), arrays(resumed.model))
    assert "options.toml" in bucket.keys("run/") and bucket.keys("run/tensorboard/")


@pytest.mark.slow
def test_a_job_that_is_refused_stops_no_other(bucket):
    url = f"{bucket.url}/run"

    def start_another(model):
        with pytest.raises(JaxmpError, match="holds a run with"):
            trainer(url, steps=9, seed=5).fit()
        return {"loss": 1.0}

    trainer(url, steps=1).fit()
    trainer(url, steps=2, evaluate=start_another).fit()
    assert "2" in bucket.saved_steps()


@pytest.mark.slow
def test_a_run_whose_only_checkpoint_was_half_replaced_resumes(bucket, monkeypatch):
    url = f"{bucket.url}/run"
    trainer(url, steps=2).fit()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(objects, "copy", lambda *_: 1 / 0)
        folder = fetched(f"{url}/checkpoints/2")
        for key in bucket.keys("run/checkpoints/2/"):
            bucket.write(f"run/checkpoints/2/.replacement/{key}", bucket.read(f"run/checkpoints/2/{key}"))
        remote._begin_replacing(folder)
        remote.recover(folder)
    assert "jaxmp.json" not in bucket.keys("run/checkpoints/2/")
    first = bucket.rows()
    trainer(url, steps=3).fit()
    assert bucket.rows()[:2] == first and len(bucket.rows()) == 3  # with their timings, so not trained again


def test_a_save_whose_files_another_job_clears_up_is_not_published(bucket, monkeypatch):
    upload = objects.upload

    def clear_up_first(path):
        if path.name == "jaxmp.json":
            remote.recover(path.parent)
        upload(path)

    monkeypatch.setattr(objects, "upload", clear_up_first)
    with pytest.raises(JaxmpError, match="Another process has begun to write"):
        jaxmp.save(jaxmp.init(Small), f"{bucket.url}/m")
    assert not bucket.keys()


def test_pytorchs_files_are_read_as_from_a_local_folder(bucket):
    for file in LLAMA.iterdir():
        bucket.write(f"meta/{file.name}", file.read_bytes())
    url = f"{bucket.url}/meta"
    assert open_config(url)[0] == open_config(LLAMA)[0]
    assert open_checkpoint(f"{url}/consolidated.00.pth").split == 2
    bucket.write("meta/tokenizer_config.json", b'{"add_bos_token": false}')
    assert jaxmp.load_tokenizer(f"{url}/tokenizer.model").encode("") == []
    bucket.write("meta/checklist.chk", b"0" * 32 + b"  consolidated.00.pth\n")
    with pytest.raises(JaxmpError, match="checklist"):
        jaxmp.load(url)


@pytest.mark.slow
def test_a_job_stops_when_another_takes_its_run_over(bucket):
    url = f"{bucket.url}/run"

    def start_another(model):
        trainer(url, steps=2).fit()
        return {"loss": 1.0}

    with pytest.raises(JaxmpError, match="Another job has begun training"):
        trainer(url, steps=5, evaluate=start_another, eval_interval=3).fit()
    assert bucket.saved_steps() == {"2"} and len(bucket.rows()) == 2


@pytest.mark.slow
def test_an_adapter_finds_and_pins_its_base_and_never_replaces_it(bucket):
    url, ids = f"{bucket.url}/run", random_ids((2, 4))
    data, options = {"input_ids": ids, "labels": ids}, {"batch_size": 2, "keep": 1, "progress": False}
    jaxmp.Trainer(tiny(TINY_LLAMA), data, out=url, steps=1, **options).fit()
    model = with_random_adapters(jaxmp.add_lora(jaxmp.load(url), 2))
    jaxmp.save(model, f"{bucket.url}/adapter", adapter_only=True)
    with pytest.raises(JaxmpError, match="would replace the adapter's base"):
        jaxmp.save(model, f"{url}/checkpoints/1", overwrite=True, adapter_only=True)
    jaxmp.Trainer(tiny(TINY_LLAMA), data, out=url, steps=2, **options).fit()
    assert json.loads(bucket.read("adapter/jaxmp.json"))["base"]["source"] == f"{url}/checkpoints/1"
    assert_same_bits(arrays(jaxmp.load(f"{bucket.url}/adapter")), arrays(model))

    step = jaxmp.train_step(model, optax.sgd(0.1))
    step.count = 7
    step.save(f"{bucket.url}/step", adapter_only=True)
    step.count = 0
    step.restore(f"{bucket.url}/step")
    assert step.count == 7


def test_conversion_to_and_from_a_store(bucket):
    assert f"Wrote:     {bucket.url}/ours " in convert(LLAMA, f"{bucket.url}/ours").stdout
    convert(f"{bucket.url}/ours", f"{bucket.url}/hf", "--to", "hf")
    assert {"config.json", "model.safetensors", "tokenizer.model"} <= bucket.keys("hf/")
    assert_same_bits(arrays(jaxmp.load(f"{bucket.url}/hf")), arrays(jaxmp.load(LLAMA)))
    assert "would replace the source" in convert(*[f"{bucket.url}/ours"] * 2, "--overwrite", code=1).stderr
    assert "replaces nothing" in convert(LLAMA, f"{bucket.url}/hf", "--to", "hf", "--overwrite", code=1).stderr


def test_a_failed_request_is_never_taken_for_an_empty_folder(bucket, monkeypatch):
    url = f"{bucket.url}/run"
    trainer(url, steps=2).fit()
    before = bucket.keys()
    request = type(store_client(url))._iterdir

    def refuse_checkpoints(self, *arguments, prefix="", **options):
        if prefix.endswith("checkpoints/"):
            raise PermissionError("Access Denied")
        return request(self, *arguments, prefix=prefix, **options)

    monkeypatch.setattr(type(store_client(url)), "_iterdir", refuse_checkpoints)
    with pytest.raises(OSError, match=r"Access Denied.*credentials"):
        trainer(url, steps=3).fit()
    assert bucket.keys() == before


def test_mistakes(bucket, tmp_path):
    bucket.write("theirs/config.json", b"{}")
    for url, message in [
        (bucket.url, "is a whole bucket"),
        (f"{bucket.url}/run[1]", "names may have only"),
        (f"{bucket.url}/theirs", "holds something other than a jaxmp run"),
        ("s3://no-such-bucket/run", "Check that the bucket exists"),
    ]:
        with pytest.raises((JaxmpError, OSError), match=message):
            trainer(url, steps=1).fit()
    with pytest.raises(FileNotFoundError, match=f"^{bucket.url}/absent does not exist"):
        jaxmp.load(f"{bucket.url}/absent")
    job = [*lm_job(tmp_path, 1), "--data", f"{bucket.url}/a.txt", "--out", tmp_path / "run", "--mesh", "model=1"]
    assert "where a local path is needed" in run(main, *job, code=1).stderr
    assert bucket.keys() == {"theirs/config.json"}


@pytest.mark.slow
def test_two_processes_share_a_run_and_the_commands_open_it(bucket, tmp_path):
    url = f"{bucket.url}/run"
    for steps in (2, 4):
        pair = start_two([*lm_job(tmp_path, steps), "--out", url, "--mesh", "data=2,model=2", "--fsdp"], tmp_path)
        for status, output in list(map(finish, pair)):
            assert status == 0, output
    assert f"Resuming {url} from step 2" in (tmp_path / "0.log").read_text()
    assert bucket.keys("run/checkpoints/4/ocdbt.process_1/")
    run(main, *lm_job(tmp_path, 4), "--out", tmp_path / "one", "--mesh", "model=1")
    assert_close(losses(bucket.rows()), losses(logged(tmp_path / "one")))

    def scores(model):
        flags = "--model", model, "--data", tmp_path / "data.txt", "--mesh", "model=1", "--json"
        return json.loads(run(main, "eval", *flags).stdout)["loss"]

    assert_close(scores(url), scores(tmp_path / "one"))
