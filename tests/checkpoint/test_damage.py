"""Changed bytes are refused by name, and nothing else is called damage."""

import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxmp
from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.checkpoint import reader
from jaxmp.cli.main import main
from jaxmp.errors import DamagedCheckpoint
from tests.formats.write import CONFIGS
from tests.helpers import (
    TEXTS,
    TINY_LLAMA,
    arrays,
    assert_same_bits,
    convert,
    copy_of,
    edit_json,
    logged,
    read_json,
    run,
    snapshot,
    stored,
    tiny,
    with_random_adapters,
    word_pieces,
)
from tests.small_run import Small, losses, trainer

RELEASED = Path(__file__).parents[1] / "formats" / "v1"
THREE_LAYERS = TINY_LLAMA.replace(num_layers=3)


def flip(path, place, bit=0):
    data = bytearray(path.read_bytes())
    data[place] ^= 1 << bit
    path.write_bytes(data)


def flip_inside(folder, values):
    """In every file that holds these values, as an index's older copies may."""
    wanted = values.tobytes()
    places = {path: path.read_bytes().find(wanted) for path in folder.rglob("*") if path.is_file()}
    assert max(places.values()) >= 0
    for path, place in places.items():
        if place >= 0:
            flip(path, place + len(wanted) // 2)


@pytest.mark.parametrize("name", ["params.embedding.weight", "params.layers.1.mlp.up.weight"])
def test_a_flipped_bit_is_refused_by_every_reader_with_the_tensors_name(name, tmp_path):
    jaxmp.save(model := tiny(TINY_LLAMA), folder := tmp_path / "model")
    flip_inside(folder, arrays(model)[name])
    for read in (lambda: jaxmp.load(folder), lambda: jaxmp.restore(TINY_LLAMA.build, folder)):
        with pytest.raises(JaxmpError, match=f"damaged or incomplete: {name}"):
            read()
    assert name in convert(folder, tmp_path / "hf", "--to", "hf", code=1).output and not (tmp_path / "hf").exists()
    with pytest.raises(Exception, match="DATA_LOSS"):
        ocp.PyTreeCheckpointer().restore(folder)


def test_arrays_from_another_save_are_refused(tmp_path):
    jaxmp.save(jaxmp.init(Small), tmp_path / "a")
    jaxmp.save(jaxmp.init(Small, seed=1), tmp_path / "b")
    shutil.copy(tmp_path / "a" / "jaxmp.json", tmp_path / "b")
    with pytest.raises(JaxmpError, match=r"params\.mlp\.\w+\.weight fails its checksum"):
        jaxmp.restore(Small, tmp_path / "b")


def test_checksums_do_not_depend_on_the_mesh(tmp_path):
    found = []
    for shape in ("1x1", "2x4", "1x5"):
        jaxmp.save(tiny(TINY_LLAMA, shape, fsdp=True), tmp_path / shape)
        found.append(read_json(tmp_path / shape / "jaxmp.json")["tensor_checksums"])
    assert found[0] == found[1] == found[2] and set(found[0]) == set(arrays(tiny(TINY_LLAMA)))


def changed(model, path):
    """With one value moved, which no sample of the tensor holds."""
    values = arrays(model)
    values[path] = values[path].copy()
    values[path].flat[values[path].size // 2 + 1] += 0.5
    return jaxmp.restore(model.config.build, {name.removeprefix("params."): x for name, x in values.items()})


@pytest.mark.parametrize("layout", ["jaxmp", "hf"])
@pytest.mark.parametrize("path", ["params.layers.1.mlp.up.weight", "params.layers.2.mlp_norm.weight"])
def test_an_adapter_refuses_a_base_with_one_other_value(path, layout, tmp_path):
    def write_base(model):
        jaxmp.save(model, base if layout == "jaxmp" else tmp_path / "ours", overwrite=True)
        if layout == "hf":
            convert(tmp_path / "ours", base, "--to", "hf", "--overwrite")

    base, adapter = tmp_path / "base", tmp_path / "adapter"
    write_base(first := tiny(THREE_LAYERS))
    model = with_random_adapters(jaxmp.add_lora(jaxmp.load(base), 2, targets=["query"]))
    step = jaxmp.train_step(model, jaxmp.AdamW().build(1))
    step.save(adapter, adapter_only=True)

    write_base(other := changed(first, path))
    with pytest.raises(JaxmpError, match=f"trained on other weights.*{path} differs"):
        jaxmp.load(adapter)
    assert path in convert(adapter, tmp_path / "merged", "--to", "hf", code=1).output
    with pytest.raises(JaxmpError, match=f"{path} differs"):
        jaxmp.train_step(jaxmp.add_lora(other, 2, targets=["query"]), jaxmp.AdamW().build(1)).restore(adapter)
    with pytest.warns(JaxmpWarning, match=f"{path} differs"):
        jaxmp.load(base, adapter=adapter)

    write_base(first)
    assert_same_bits(arrays(jaxmp.load(adapter)), arrays(model))


def test_a_base_is_known_again_in_another_dtype_and_layout(tmp_path):
    jaxmp.save(tiny(TINY_LLAMA), tmp_path / "base")
    model = jaxmp.add_lora(jaxmp.load(tmp_path / "base", param_dtype="bfloat16"), 2, targets=["query"])
    jaxmp.save(model, tmp_path / "adapter", adapter_only=True)
    assert all("lora" in path for path in reader.read_tensors(tmp_path / "adapter"))
    convert(tmp_path / "base", tmp_path / "hf", "--to", "hf", "--dtype", "bfloat16")
    with warnings.catch_warnings(action="error", category=JaxmpWarning):
        for base in ("base", "hf"):
            again = jaxmp.load(tmp_path / base, adapter=tmp_path / "adapter", param_dtype="bfloat16")
            assert_same_bits(arrays(again), arrays(model))


def test_an_adapter_on_a_released_base_knows_it_whole(tmp_path):
    base = shutil.copytree(RELEASED / "llama", tmp_path / "base")
    jaxmp.save(jaxmp.add_lora(jaxmp.load(base), 2), tmp_path / "adapter", adapter_only=True)
    jaxmp.save(changed(jaxmp.load(base), "params.norm.weight"), base, overwrite=True)
    with pytest.raises(JaxmpError, match=r"params\.norm\.weight differs"):
        jaxmp.load(tmp_path / "adapter")


def kind_of(file, run):
    """Files of one kind have random names in one folder."""
    path = file.relative_to(run)
    return str(path.parent if path.parent.name in ("d", "tensorboard") else path)


@pytest.mark.slow
def test_a_flipped_bit_in_each_kind_of_file_of_a_run_gives_a_refusal_or_the_same_result(tmp_path):
    def train(out, steps):
        model = tiny(CONFIGS["gpt2"].replace(num_layers=1, mlp_size=64))
        model.tokenizer = tokenizer
        options = {"batch_size": 2, "keep": 1, "log_interval": 1, "progress": False}
        result = jaxmp.tasks.LM(seq_length=6).train(model, data, out=out, steps=steps, **options)
        return result["loss"], jaxmp.load_tokenizer(out).encode(TEXTS[0]), arrays(jaxmp.load(out))

    (data := tmp_path / "text.txt").write_text("\n".join(TEXTS))
    tokenizer, draw = word_pieces(tmp_path), random.Random(0)
    train(whole := tmp_path / "whole", 1)
    loss, ids, weights = train(shutil.copytree(whole, tmp_path / "on"), 2)
    files = sorted((path for path in whole.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest = {kind_of(file, whole): file for file in files}
    assert len(largest) > 14

    refused = set()
    for number, (kind, file) in enumerate(sorted(largest.items())):
        copy = shutil.copytree(whole, tmp_path / str(number))
        flip(copy / file.relative_to(whole), draw.randrange(file.stat().st_size), draw.randrange(8))
        try:
            with warnings.catch_warnings(action="ignore"):
                assert jaxmp.load_tokenizer(copy).encode(TEXTS[0]) == ids  # resuming does not read the tokenizer
                result = train(copy, 2)
        except JaxmpError as error:
            assert "is damaged" in str(error), kind
            refused.add(kind.removeprefix("checkpoints/1/"))
        else:
            assert result[:2] == (loss, ids), kind
            assert_same_bits(result[2], weights)
    assert {"jaxmp.json", "manifest.ocdbt", "d", "tokenizer/vocab.txt"} <= refused


@pytest.mark.slow
def test_no_flipped_bit_of_the_manifest_changes_the_model(tmp_path):
    jaxmp.save(model := tiny(CONFIGS["gpt2"]), tmp_path / "model")
    manifest, draw = tmp_path / "model" / "jaxmp.json", random.Random(0)
    size = manifest.stat().st_size
    for place in [*range(80), *draw.sample(range(size), 200)]:
        flip(manifest, place, bit := draw.randrange(8))
        try:
            with warnings.catch_warnings(action="ignore"):
                again = jaxmp.load(tmp_path / "model")
        except JaxmpError:
            pass
        else:
            assert again.config == model.config
        flip(manifest, place, bit)


def test_any_flipped_bit_in_the_store_is_called_damage_or_changes_nothing(tmp_path):
    """How TensorStore spreads the tensors over files varies, and some bytes belong to indexes that it has replaced."""
    jaxmp.save(model := tiny(TINY_LLAMA.replace(num_layers=1)), folder := tmp_path / "model")
    wanted, draw = arrays(model), random.Random(0)

    def is_refused(file, place):
        flip(file, place, bit := draw.randrange(8))
        try:
            assert_same_bits({path: tensor.read() for path, tensor in reader.read_tensors(folder).items()}, wanted)
        except DamagedCheckpoint:
            return True
        finally:
            flip(file, place, bit)
        return False

    def refusals(file):
        size = file.stat().st_size
        return [is_refused(file, place) for place in [*range(0, 24, 3), *draw.sample(range(size), 8), size - 1]]

    (index,) = folder.glob("d/*")
    assert all(refusals(folder / "manifest.ocdbt") + refusals(index))
    data = list(folder.glob("ocdbt.process_0/d/*"))
    for file in data:
        refusals(file)
    matrices = [array.tobytes() for array in wanted.values() if array.size > 500]  # smaller ones lie in the index
    assert len(matrices) == 7
    for matrix in matrices:
        (file,) = [file for file in data if matrix in file.read_bytes()]
        start = file.read_bytes().index(matrix)
        assert all(is_refused(file, start + place) for place in (0, draw.randrange(len(matrix)), len(matrix) - 1))


def test_an_edited_manifest_is_used_with_a_warning(tmp_path):
    jaxmp.save(tiny(TINY_LLAMA), tmp_path / "model")
    manifest = tmp_path / "model" / "jaxmp.json"
    edit_json(manifest, config=read_json(manifest)["config"] | {"eos_token_id": 7})
    with pytest.warns(JaxmpWarning, match="jaxmp.json has changed since it was saved"):
        assert jaxmp.load(tmp_path / "model").config == TINY_LLAMA.replace(eos_token_id=7)


@pytest.mark.slow
def test_the_newest_whole_checkpoint_is_named_and_the_advice_works(tmp_path):
    (first := trainer(out := tmp_path / "run", keep=None)).fit()
    for step in ("8", "12"):
        flip(out / "checkpoints" / step / "manifest.ocdbt", 20)
    before, again = snapshot(out), trainer(out)
    advice = "The checkpoint of step 4 is whole: --tag 4 .* move 8 and 12 out of"
    for read in (again.fit, lambda: jaxmp.restore(Small, out), lambda: again.step.restore(out)):
        with pytest.raises(JaxmpError, match=advice):
            read()
    manifest = out / "checkpoints" / "12" / "jaxmp.json"
    flip(manifest, 200)  # of a model of the user's own, a command reads nothing else
    assert "step 4 is whole" in run(main, "generate", "--model", manifest.parent, "a", code=1).output
    flip(manifest, 200)
    assert snapshot(out) == before
    assert_same_bits(arrays(again.model), arrays(jaxmp.init(Small)))

    for step in ("8", "12"):
        (out / "checkpoints" / step).rename(tmp_path / step)
    again.fit()
    assert losses(logged(out)) == losses(first.history)


def test_a_read_that_the_system_refuses_is_no_damage(tmp_path):
    jaxmp.save(jaxmp.init(Small), tmp_path / "model")
    index = tmp_path / "model" / "manifest.ocdbt"
    index.unlink()
    index.symlink_to(index.name)  # even root cannot open a loop of links
    with pytest.raises(JaxmpError, match=r"Cannot read its index.*try again") as caught:
        jaxmp.restore(Small, tmp_path / "model")
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("name", ["consolidated.01.pth", "tokenizer.model"])
def test_metas_checklists_are_checked(name, tmp_path):
    folder = copy_of("llama2-meta-mp2", tmp_path)
    wanted = stored(folder)
    if name.endswith(".pth"):
        flip_inside(folder, np.split(wanted["params.head.weight"], 2)[1])
    else:
        flip(folder / name, 300)
    with pytest.raises(JaxmpError, match=f"{name} does not match its MD5 sum"):
        jaxmp.load(folder)
    assert "MD5" in convert(folder, tmp_path / "out", code=1).output and not (tmp_path / "out").exists()


def test_metas_settings_may_be_edited(tmp_path):
    folder = copy_of("llama2-meta-mp2", tmp_path)
    edit_json(folder / "params.json", norm_eps=1e-4)
    assert "params.json does not match its MD5 sum" in convert(folder, tmp_path / "out").output
    assert jaxmp.load(tmp_path / "out").config.norm_eps == 1e-4
