"""Text, JSON and JSON Lines files, as editors and programs save them."""

import gzip
import subprocess
import sys

import pytest

from jaxmp import JaxmpError
from jaxmp.data.files import inside, read_json, read_text, replace_file
from jaxmp.data.records import read_json_lines, read_lines, read_pieces
from jaxmp.data.splits import files_of_split

TEXT = "one\r\ncafé\r中\n"
ENCODED = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "utf-16-le": ("\ufeff" + TEXT).encode("utf-16-le"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
}


@pytest.fixture
def write(tmp_path):
    def write(data, name="a.txt"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ENCODED)
def test_encodings_and_line_endings(encoding, write):
    data = ENCODED[encoding]
    lines = [(1, "one\n"), (2, "café\n"), (3, "中\n")]
    assert read_text(write(data)) == "one\ncafé\n中\n"
    assert list(read_lines(write(data))) == lines
    # Browsers unpack a .gz without renaming it, so the contents decide and not the name.
    assert list(read_lines(write(data, "a.txt.gz"))) == lines
    assert list(read_lines(write(gzip.compress(data), "a.txt"))) == lines


def test_a_legacy_encoding_is_refused_by_its_line(write):
    path = write("ok\ncafé".encode("cp1252"))
    with pytest.raises(JaxmpError, match="line 2, is not UTF-8"):
        read_text(path)
    with pytest.raises(JaxmpError, match="line 2, is not UTF-8"):
        list(read_lines(path))


def test_16_bit_token_ids_are_not_taken_for_utf_16(write):
    with pytest.raises(JaxmpError, match="line 1, is not UTF-8"):
        list(read_lines(write(b"\x05\x00\x41\x00\x10\x27")))


def test_a_long_line_comes_in_pieces_under_one_number(write):
    assert list(read_pieces(write(b"abcde\nf"), 4)) == [(1, "abcd"), (1, "e\n"), (2, "f")]


@pytest.mark.parametrize(
    ("data", "places"),
    [(b'{"a": 1}\n\n{"a": 2}', ["line 1,", "line 3,"]), (b'\n[{"a": 1},\n{"a": 2}]', ["item 1,", "item 2,"])],
)
def test_json_records_know_their_places(data, places, write):
    path = write(data, "a.json")
    assert list(read_json_lines(path)) == [(f"{path}, {places[0]}", {"a": 1}), (f"{path}, {places[1]}", {"a": 2})]


def test_only_the_first_line_may_open_a_list(write):
    with pytest.raises(JaxmpError, match="line 2, must be a JSON object"):
        list(read_json_lines(write(b'{"a": 1}\n[{"a": 2}]')))


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"{", "not valid JSON"), (b"[]", "not a list"), (b"version https://git-lfs.github.com/spec/v1", "git lfs pull")],
)
def test_bad_json_files(data, message, write):
    with pytest.raises(JaxmpError, match=message):
        read_json(write(data))


@pytest.mark.parametrize("name", ["../a", "/a", "C:a", "a\\..\\..\\b", "", ".", "a\n", "a" * 201, 3])
def test_a_name_may_not_lead_out_of_its_folder(name, tmp_path):
    assert inside(tmp_path, "a/b.bin", "index.json") == tmp_path / "a" / "b.bin"
    with pytest.raises(JaxmpError, match="not a name inside"):
        inside(tmp_path, name, "index.json")


def test_replacing_a_file_follows_a_link(write, tmp_path):
    target = write(b"old")
    (tmp_path / "link").symlink_to(target)
    replace_file(tmp_path / "link", b"new")
    assert target.read_bytes() == b"new"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "link"]


def test_a_split_is_found_by_its_whole_name_before_a_word_of_it(write, tmp_path):
    for name in ("train.txt", "wiki.train.txt", "wiki.valid.txt", ".valid.txt"):
        write(b"", name)
    assert files_of_split(tmp_path, "train", [".txt"]) == [tmp_path / "train.txt"]
    assert files_of_split(tmp_path, "dev", [".txt"]) == [tmp_path / "wiki.valid.txt"]
    with pytest.raises(JaxmpError, match=r"has no test\.\* file"):
        files_of_split(tmp_path, "test", [".txt"])


def test_the_readers_import_nothing_slow():
    code = "import sys, jaxmp.data.series; print({'jax', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
