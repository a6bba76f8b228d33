"""A large matrix is converted a strip of rows at a time, with the same bytes and the same checks as a whole one."""

import shutil

import numpy as np
import pytest

from jaxmp.checkpoint import reader
from jaxmp.converters.files.views import View
from jaxmp.tensor import Tensor
from tests.helpers import assert_same_bits, checkpoint, convert, edit_json, heads_of, read_json, snapshot, stored

STRIP_BYTES = 2048


def use_small_strips(monkeypatch):
    monkeypatch.setattr("jaxmp.tensor._STRIP_BYTES", STRIP_BYTES)
    monkeypatch.setattr("jaxmp.checkpoint.writer._MOST_CHUNK_BYTES", 256)


def sizes_returned(monkeypatch, owner, method):
    """A list that gains the bytes of each array that the method returns."""
    sizes, original = [], getattr(owner, method)

    def watched(*arguments):
        values = original(*arguments)
        sizes.append(values.nbytes)
        return values

    monkeypatch.setattr(owner, method, watched)
    return sizes


def imported(case, folder, *flags):
    convert(checkpoint(case), folder, *(f"--num-heads={count}" for count in heads_of(case).values()), *flags)
    return folder


@pytest.mark.parametrize("flags", [(), ("--dtype", "bfloat16")], ids=["as stored", "cast"])
@pytest.mark.parametrize("case", ["glm-mp4", "llama2-meta-mp2"])
def test_strips_give_the_same_checkpoint_and_the_same_export(case, flags, tmp_path, monkeypatch):
    whole = imported(case, tmp_path / "whole", *flags)
    convert(whole, tmp_path / "whole-hf", "--to", "hf")

    use_small_strips(monkeypatch)
    strips = imported(case, tmp_path / "strips", *flags)
    assert read_json(strips / "jaxmp.json") == read_json(whole / "jaxmp.json")
    assert_same_bits(stored(strips), stored(whole))

    sizes = sizes_returned(monkeypatch, reader._StoredArray, "_unverified")
    convert(strips, tmp_path / "strips-hf", "--to", "hf")
    assert snapshot(tmp_path / "strips-hf") == snapshot(tmp_path / "whole-hf")
    assert max(sizes) < stored(whole)["params.embedding.weight"].nbytes / 4


def test_an_import_reads_no_large_matrix_whole(tmp_path, monkeypatch):
    whole = imported("llama2-meta-mp2", tmp_path / "whole")
    convert(whole, tmp_path / "hf", "--to", "hf")
    use_small_strips(monkeypatch)
    sizes = sizes_returned(monkeypatch, View, "_read_span")
    convert(tmp_path / "hf", tmp_path / "strips")
    assert max(sizes) < stored(whole)["params.embedding.weight"].nbytes / 4


def test_an_export_in_strips_verifies_the_whole_tensors_checksum(tmp_path, monkeypatch):
    use_small_strips(monkeypatch)
    folder = imported("llama2-meta-mp2", tmp_path / "ours")
    path = "params.embedding.weight"
    assert len(reader.read_tensors(folder)[path].strips) > 4
    checksums = read_json(folder / "jaxmp.json")["tensor_checksums"]
    other = shutil.copytree(folder, tmp_path / "other")
    edit_json(other / "jaxmp.json", tensor_checksums=checksums | {path: "0" * 16})
    assert f"{path} fails its checksum" in convert(other, tmp_path / "hf", "--to", "hf", code=1).output
    assert not (tmp_path / "hf").exists()


def test_rows_in_any_order_raise_no_false_alarm(tmp_path):
    tensor = reader.read_tensors(imported("llama2-meta-mp2", tmp_path / "ours"))["params.embedding.weight"]
    whole, end = tensor.read(), tensor.shape[0]
    for start, stop in [(0, 5), (0, 3), (9, end), (3, 5), (5, 9), (5, end), (9, end), (0, end), (0, 0), (0, end)]:
        assert np.array_equal(tensor.rows(start, stop).read(), whole[start:stop])


def test_what_must_be_read_whole_is_not_cut_into_strips(tmp_path):
    (tmp_path / "file").write_bytes(bytes(48))
    by_rows, by_columns = (View(tmp_path / "file", 0, np.dtype(np.uint8), (8, 6), at) for at in [(6, 1), (1, 8)])
    assert by_rows.tensor("x", 48).rows(2, 6).read_rows is not None
    assert by_columns.tensor("x", 48).read_rows is None
    assert Tensor.of(np.zeros((8, 6))).rows(2, 6).read_rows is None
