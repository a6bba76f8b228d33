"""The readers and writers of tensor files, against PyTorch and safetensors, and on damaged input."""

import argparse
import collections
import io
import json
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxmp import JaxmpError
from jaxmp.converters.files import pickles, views
from jaxmp.converters.files.safetensors import read_safetensors, write_safetensors
from jaxmp.converters.files.torch_reader import read_torch
from jaxmp.converters.files.torch_writer import write_torch
from jaxmp.tensor import Tensor
from tests.helpers import assert_same_bits
from tests.oracles import to_numpy, torch, torch_weights

safetensors = pytest.importorskip("safetensors.torch")
FORMS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}}


def values(file):
    return {name: tensor.read() for name, tensor in file.tensors.items()}


def state():
    torch.manual_seed(0)
    flat = torch.randn(500).half()
    matrix = flat[100:400].view(20, 15)
    return collections.OrderedDict(
        offset=flat[7:67].view(6, 10),
        transposed=matrix.T,
        columns=matrix[:, 3:9],
        stepped=matrix[::3, 1::4],
        expanded=flat[:4].expand(3, 4),
        parameter=torch.nn.Parameter(torch.randn(3, 2, 2).bfloat16()),
        scalar=torch.tensor(2.5),
        empty=torch.zeros(0, 3),
        ids=torch.arange(5),
        权重=torch.ones(2, dtype=torch.bool),
    )


def wanted(tensors):
    return {name: to_numpy(tensor.contiguous()) for name, tensor in tensors.items()}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("form", FORMS)
def test_views_dtypes_and_strange_objects(form, protocol, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_BLOCK", 64)  # so that views with gaps take several blocks
    extras = {"args": argparse.Namespace(a={1, 2}), "rng": np.random.get_state(), "size": torch.Size([1]), (1, 2): 3j}
    torch.save({"iteration": 7, **extras, "module": state()}, tmp_path / "f", pickle_protocol=protocol, **FORMS[form])
    file = read_torch(tmp_path / "f")
    assert_same_bits(values(file), wanted(state()))
    assert np.array_equal(file.tensors["transposed"].rows(2, 5).read(), wanted(state())["transposed"][2:5])
    assert file.facts == {"iteration": 7}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("form", FORMS)
def test_no_code_from_the_file_runs(form, tmp_path):
    trap = Trap(tmp_path / "ran")
    torch.save({"optimizer": trap, "module": {"w": torch.ones(2)}}, tmp_path / "beside", **FORMS[form])
    assert values(read_torch(tmp_path / "beside"))["w"].tolist() == [1, 1]
    torch.save({"w": trap}, tmp_path / "among", **FORMS[form])
    with pytest.raises(JaxmpError, match=r"'w' in .*among is not a plain tensor \(it is a posix.mkdir\)"):
        read_torch(tmp_path / "among")
    assert not trap.path.exists()


def test_a_view_reads_its_own_bytes_and_not_its_storage(tmp_path):
    flat = torch.arange(4_000_000, dtype=torch.float32)
    torch.save({"w": flat[3_000_000:3_000_100].view(10, 10)}, tmp_path / "f")
    tracemalloc.start()
    first = values(read_torch(tmp_path / "f"))["w"][0, 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert first == 3_000_000 and peak < 500_000


@pytest.mark.parametrize("zip64", [False, True])
def test_written_files_open_in_pytorch_and_safetensors(zip64, tmp_path, monkeypatch):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    arrays = wanted(state())
    tensors = {name: Tensor.of(array) for name, array in arrays.items()}
    write_torch({tmp_path / "f.pt": {"module": tensors, "iteration": 2**40}})
    for options in ({"weights_only": True}, {"mmap": True}):
        assert_same_bits(torch_weights(tmp_path / "f.pt", **options), arrays)
    assert torch.load(tmp_path / "f.pt", mmap=True)["module"]["parameter"].data_ptr() % 64 == 0
    assert_same_bits(values(read_torch(tmp_path / "f.pt")), arrays)
    write_safetensors(tmp_path / "f.safetensors", tensors)
    assert_same_bits(wanted(safetensors.load_file(tmp_path / "f.safetensors")), arrays)


@pytest.fixture(scope="module")
def valid():
    files = {"safetensors": safetensors.save({name: tensor.contiguous().clone() for name, tensor in state().items()})}
    for form, options in FORMS.items():
        torch.save({"module": state(), "rng": np.arange(3)}, buffer := io.BytesIO(), **options)
        files[form] = buffer.getvalue()
    return files


def attempt(form, data, folder):
    """The file's tensors, or None after an error that names the file. Nothing large may be allocated."""
    path = folder / "damaged"
    path.write_bytes(data)
    tracemalloc.start()
    try:
        return values((read_safetensors if form == "safetensors" else read_torch)(path))
    except JaxmpError as error:
        assert str(path) in str(error)
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 40 * 2**20


seeded = settings(
    derandomize=True, max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_the_undamaged_files_are_read(form, valid, tmp_path):
    assert_same_bits(attempt(form, valid[form], tmp_path), wanted(state()))


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@seeded
@given(data=st.data())
def test_a_cut_file_is_an_error(form, valid, tmp_path, data):
    length = data.draw(st.integers(0, len(valid[form]) - 1))
    assert attempt(form, valid[form][:length], tmp_path) is None


@pytest.mark.parametrize(
    "form",
    [
        pytest.param("zip", marks=pytest.mark.slow),
        pytest.param("legacy", marks=pytest.mark.slow),
        "safetensors",
        "zip without checksums",
    ],
)
@seeded
@given(seed=st.integers(0, 2**32))
def test_a_corrupt_file_is_read_or_refused_but_never_crashes(form, valid, tmp_path, seed):
    random, data = np.random.default_rng(seed), bytearray(valid[form.split()[0]])
    reach = len(data)
    if "checksums" in form:
        entry = data.index(b"PK\1\2")
        data[entry + 16 : entry + 20], reach = bytes(4), 1200
    for place in random.integers(0, reach, random.integers(1, 4)):
        patch = [random.bytes(1), b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0"][random.integers(4)]
        data[place : place + len(patch)] = patch
    found = attempt(form, bytes(data), tmp_path)
    assert found is None or all(isinstance(array, np.ndarray) for array in found.values())


def zipped(shape, strides, offset=0):
    """A torch file with one tensor over a storage of 4 floats."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "cpu", 4) if value is ... else None

    class View:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (..., offset, shape, strides, False, {})

    Pickler(table := io.BytesIO(), 2).dump({"w": View()})
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", table.getvalue())
        archive.writestr("a/data/0", np.arange(4, dtype=np.float32).tobytes())
    return buffer.getvalue()


def test_sizes_and_offsets_are_checked_before_allocating(tmp_path):
    assert attempt("zip", zipped((2,), (2,), 1), tmp_path)["w"].tolist() == [1, 3]
    for view in [
        ((5,), (1,)),
        ((2,), (1,), 3),
        ((2,), (-1,), 2),
        ((200,) * 8, (0,) * 8),
        ((2**62, 0), (1, 1)),
        ((1,), (1,), -1),
    ]:
        assert attempt("zip", zipped(*view), tmp_path) is None
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    for data in (len(header).to_bytes(8, "little") + header, (2**60).to_bytes(8, "little") + header):
        assert attempt("safetensors", data, tmp_path) is None


def test_pickles_that_would_exhaust_pythons_own_unpickler(tmp_path):
    huge_memo = b"\x80\x02K\x01r\xff\xff\xff\x7f."
    deep_key = b"\x80\x02})" + b"\x85" * 100_000 + b"K\x01s."
    assert pickles.parse(io.BytesIO(huge_memo)) == 1
    assert pickles.parse(io.BytesIO(deep_key)) == {}
    assert attempt("legacy", b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), tmp_path) is None
