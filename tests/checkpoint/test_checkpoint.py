"""`save`, `restore` and `resize_embeddings`."""

import errno
import os
import subprocess
import sys

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx

import jaxmp
from jaxmp import JaxmpError, nn
from jaxmp.checkpoint import format as checkpoint_format
from jaxmp.checkpoint.shares import Piece, Share
from jaxmp.checkpoint.writer import write_store
from jaxmp.models import GLM
from jaxmp.sharding.padded import unpadded
from jaxmp.tensor import Tensor
from tests.helpers import (
    GLM_TOKENIZER,
    TINY_GLM,
    TINY_LLAMA,
    arrays,
    assert_close,
    assert_same_bits,
    checkpoint,
    convert,
    edit_json,
    load_case,
    mesh,
    random_ids,
    read_json,
    share,
    snapshot,
    tiny,
)


class Odd(nnx.Module):
    """Integer keys, PRNG keys, a bare array, a variable that holds a tree, a shared layer, and an empty array."""

    def __init__(self, rngs, width=8):
        self.layers = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(11)])
        self.shared = self.layers[0]
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.key = nnx.Variable(rngs())
        self.counts = nnx.Variable({"seen": jnp.arange(3), "flag": jnp.array(True)})
        self.table = jax.random.normal(rngs(), (2, 2))
        self.wide = nn.Linear({"embed": width}, {"mlp": 12}, rngs=rngs)
        self.empty = nnx.Param(jnp.zeros((0, 4)))


def raw(model):
    def bits(x):
        return np.asarray(jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x)

    return {jax.tree_util.keystr(path): bits(x) for path, x in jax.tree.leaves_with_path(unpadded(nnx.state(model)))}


@pytest.mark.parametrize(("first", "second"), [("2x4", "1x1"), ("1x1", "1x8"), ("1x5", "2x3")])
def test_saved_on_one_mesh_and_loaded_on_another(first, second, tmp_path):
    model = tiny(TINY_GLM, first, fsdp=True)
    jaxmp.save(model, tmp_path / "out")
    again = jaxmp.load(tmp_path / "out", mesh=mesh(second))
    assert again.config == model.config and nnx.graphdef(again) == nnx.graphdef(tiny(TINY_GLM, second))
    assert_same_bits(raw(again), raw(model))
    assert share(again.layers.block.attention.key.weight[...]) == 1 / mesh(second).shape["model"]


def test_integer_keys_and_prng_keys_round_trip(tmp_path):
    model = jaxmp.init(Odd, mesh=mesh("1x2"), seed=3)
    model.dropout(jnp.ones(4), deterministic=False)
    jaxmp.save(model, tmp_path / "out")
    again = jaxmp.restore(Odd, tmp_path / "out", mesh=mesh("2x4"))
    assert_same_bits(raw(again), raw(model))
    assert again.shared is again.layers[0] and again.key.dtype == model.key.dtype
    masks = [m.dropout(np.ones(64), deterministic=False).tolist() for m in (model, again)]
    assert masks[0] == masks[1]


def test_a_checkpoint_does_not_know_that_layers_are_scanned(tmp_path):
    def layer(rngs):
        return nn.Linear({"embed": 4}, {"embed": 4}, rngs=rngs)

    scanned = jaxmp.init(lambda rngs: nnx.Dict(layers=nn.Stack(layer, 3, rngs=rngs)))
    jaxmp.save(scanned, tmp_path / "out")
    listed = jaxmp.restore(lambda rngs: nnx.Dict(layers=nnx.List([layer(rngs) for _ in range(3)])), tmp_path / "out")
    assert np.array_equal([one.weight[...] for one in listed.layers], scanned.layers.block.weight[...])


def test_stock_orbax_opens_a_converted_checkpoint(tmp_path):
    convert(checkpoint("glm-mp4"), tmp_path / "out", "--num-heads", 8)
    model = load_case("glm-mp1", param_dtype="float16")
    for checkpointer in (ocp.PyTreeCheckpointer(), ocp.StandardCheckpointer()):
        tree = checkpointer.restore(tmp_path / "out")
        flat = {jax.tree_util.keystr(p, simple=True, separator="."): x for p, x in jax.tree.leaves_with_path(tree)}
        assert_same_bits(flat, arrays(model))
    assert tree["params"]["layers"]["1"]["attention"]["query"]["weight"].shape == (8, 8, 64)
    manifest = read_json(tmp_path / "out" / "jaxmp.json")
    assert (manifest["format_version"], manifest["architecture"], manifest["config"]["num_heads"]) == (1, "glm", 8)
    assert not (tmp_path / "out" / "_sharding").exists()


def test_the_tokenizer_travels(tmp_path):
    model = load_case("glm-mp1", tokenizer=GLM_TOKENIZER, config={"fix_command_token": True})
    jaxmp.save(model, tmp_path / "own")
    assert jaxmp.load_tokenizer(tmp_path / "own") == jaxmp.load(tmp_path / "own").tokenizer == model.tokenizer
    assert jaxmp.load_tokenizer(tmp_path / "own").encode("[gMASK]") == [361]
    assert not jaxmp.load(tmp_path / "own", config={"fix_command_token": False}).tokenizer.settings.fix_command_token
    jaxmp.save(jaxmp.init(Odd), tmp_path / "given", tokenizer=model.tokenizer.with_tokens(["<new>"]))
    assert jaxmp.load_tokenizer(tmp_path / "given").encode("<new>") == [362]


@pytest.mark.slow
def test_a_tied_output_stays_one_parameter(tmp_path):
    model = jaxmp.resize_embeddings(tiny(TINY_GLM, "1x2"), 1003)
    ids = random_ids((2, 5))
    jaxmp.train_step(model, optax.sgd(1.0))({"input_ids": ids, "labels": ids + 750})
    jaxmp.save(model, tmp_path / "out")
    again = jaxmp.load(tmp_path / "out")
    assert [path for path, value in arrays(again).items() if len(value) == 1003] == ["params.embedding.weight"]
    out = again(ids)
    assert_close(out.logits, np.asarray(out.last_hidden_state) @ np.asarray(model.embedding.weight[...]).T)


def test_resizing_keeps_the_old_rows_on_any_mesh():
    ids, single = random_ids((2, 5)), tiny(TINY_LLAMA)
    before = single(ids).logits
    split = jaxmp.resize_embeddings(tiny(TINY_LLAMA, "1x8"), 256)
    assert_same_bits(arrays(split), arrays(jaxmp.resize_embeddings(single, 256)))
    assert split.config.vocab_size == 256 and split.head.weight.sharding.spec == jax.P("model")
    logits = np.asarray(split(ids).logits)
    assert_close(logits[..., :251], before)
    assert_close(logits[..., 255], before.mean(-1))
    assert_close(jaxmp.resize_embeddings(split, 251)(ids).logits, before)


def test_resizing_refuses_to_drop_tokens():
    with pytest.raises(JaxmpError, match="Pass the new total"):
        jaxmp.resize_embeddings(load_case("glm-hf"), 1)


@pytest.fixture
def saved(tmp_path):
    jaxmp.save(tiny(TINY_LLAMA), tmp_path / "out")
    return tmp_path / "out"


def test_an_existing_folder_is_kept_unless_asked(saved):
    (saved / "notes.txt").write_text("mine")
    before = snapshot(saved.parent)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jaxmp.save(tiny(TINY_GLM), saved)
    assert snapshot(saved.parent) == before
    jaxmp.save(tiny(TINY_GLM), saved, overwrite=True)
    assert jaxmp.load(saved).config == TINY_GLM
    assert (saved / "notes.txt").read_text() == "mine" and os.listdir(saved.parent) == ["out"]


def test_overwrite_replaces_only_checkpoints(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for target, message in [(tmp_path, "holds no checkpoint"), (tmp_path / "thesis.tex", "is a file")]:
        with pytest.raises(FileExistsError, match=message):
            jaxmp.save(tiny(TINY_LLAMA), target, overwrite=True)
    assert snapshot(tmp_path) == {"thesis.tex": b"mine"}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_the_old_checkpoint(error, saved, monkeypatch):
    def fail(*_):
        raise error

    before = snapshot(saved.parent)
    monkeypatch.setattr(checkpoint_format, "manifest_bytes", fail)
    with pytest.raises(type(error), match="the disk is full" if isinstance(error, OSError) else None):
        jaxmp.save(tiny(TINY_GLM), saved, overwrite=True)
    assert snapshot(saved.parent) == before


def test_a_replacement_killed_between_its_renames_is_undone(saved):
    before = snapshot(saved.parent)
    saved.rename(saved.with_name(".out.replaced"))
    with pytest.raises(FileExistsError):
        jaxmp.save(tiny(TINY_GLM), saved)
    assert snapshot(saved.parent) == before


def test_two_writers_do_not_mix(tmp_path):
    with filelock.FileLock(tmp_path / ".out.lock"), pytest.raises(JaxmpError, match="Another process is writing"):
        jaxmp.save(tiny(TINY_LLAMA), tmp_path / "out")


@pytest.mark.slow
def test_a_killed_conversion_leaves_nothing_that_loads(tmp_path):
    arguments = [checkpoint("llama2-meta-mp2"), tmp_path / "out"]
    killed = (
        "import os, signal, tqdm; from jaxmp.cli.convert import main\n"
        "def update(bar, size):\n"
        "    bar.n += size\n"
        "    if bar.n > bar.total / 2: os.kill(os.getpid(), signal.SIGKILL)\n"
        "tqdm.tqdm.update = update; main()"
    )
    assert subprocess.run([sys.executable, "-c", killed, *arguments], capture_output=True).returncode == -9
    left = [path for path in tmp_path.rglob("*") if path.is_dir()]
    assert left and not (tmp_path / "out").exists()
    for folder in left:
        with pytest.raises(JaxmpError):
            jaxmp.load(folder)
    convert(*arguments)
    assert os.listdir(tmp_path) == ["out"]
    assert_same_bits(arrays(jaxmp.load(tmp_path / "out")), arrays(load_case("llama2-meta-mp2")))


def test_a_model_that_does_not_fit_the_checkpoint(saved):
    for change, message in [
        ({"num_layers": 3}, "lacks params.layers.2."),
        ({"num_layers": 1}, "holds params.layers.1."),
        ({"mlp_size": 99}, r"mlp.down.weight has the shape \(48, 100\) in .*, but \(48, 99\)"),
    ]:
        with pytest.raises(JaxmpError, match=message):
            jaxmp.restore(TINY_LLAMA.replace(**change).build, saved)


def test_a_checkpoint_names_no_code(tmp_path):
    class Mine(GLM):
        pass

    jaxmp.save(tiny(TINY_GLM), tmp_path / "a")
    jaxmp.save(jaxmp.restore(lambda rngs: Mine(TINY_GLM, rngs=rngs), tmp_path / "a"), tmp_path / "b")
    assert "Mine" not in (tmp_path / "b" / "jaxmp.json").read_text()
    with pytest.raises(JaxmpError, match=r"jaxmp\.restore\(build, folder\)"):
        jaxmp.load(tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": None}, "no valid format_version"),
        ({"format_version": 2}, "format version 2.*Upgrade jaxmp"),
        ({"architecture": "os.system"}, "Unknown architecture"),
    ],
)
def test_a_manifest_from_elsewhere(change, message, saved):
    edit_json(saved / "jaxmp.json", **change)
    with pytest.raises(JaxmpError, match=message):
        jaxmp.load(saved)


def test_a_chunk_is_small_and_never_reaches_into_another_processs_shard(tmp_path):
    values = np.arange(2 * 1029 * 1025, dtype=np.float32).reshape(-1, 1025)  # each half is just over 4 MiB
    index = (slice(0, 1029),)
    write_store(tmp_path, {"a": Share(values.shape, values.dtype, (1029, 1025), [Piece(index, values[index].copy)])})
    store = ts.KvStore.open({"driver": "ocdbt", "base": {"driver": "file", "path": f"{tmp_path}/"}}).result()
    array = ts.open({"driver": "zarr3"}, kvstore=store / "a/").result()
    assert array.chunk_layout.write_chunk.shape == (343, 1025)


def test_small_arrays_are_written_once(tmp_path):
    random = np.random.default_rng(0)
    values = [random.normal(size=size).astype("float32") for size in [256, 200_000] * 100]
    write_store(tmp_path, {f"a{index}": Share.whole(Tensor.of(value)) for index, value in enumerate(values)})
    stored = sum(path.stat().st_size for path in tmp_path.glob("d/*"))
    assert stored - sum(value.nbytes for value in values[1::2]) < 2 * sum(value.nbytes for value in values[::2])


@pytest.mark.parametrize("damage", ["cut", "removed", "no index"])
def test_a_damaged_checkpoint_is_never_zero_filled(damage, saved):
    largest = max(saved.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    if damage == "cut":
        os.truncate(largest, 100)
    else:
        (largest if damage == "removed" else saved / "manifest.ocdbt").unlink()
    with pytest.raises(JaxmpError, match="damaged or incomplete"):
        jaxmp.load(saved)
