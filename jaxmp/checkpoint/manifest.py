"""`jaxmp.json`, which describes a checkpoint, and holds the checksums of its tensors, its tokenizer and itself."""

from collections.abc import Mapping
from pathlib import Path

from jaxmp import __version__
from jaxmp.checkpoint.checksums import file_checksum, verify_file
from jaxmp.data.files import json_bytes, parse_json, read_bytes
from jaxmp.errors import DamagedCheckpoint, JaxmpError
from jaxmp.types import Json

FORMAT_VERSION = 1
MANIFEST = "jaxmp.json"
_BLANK = "00000000-0000000000000000"  # stands for the file's own checksum while that is taken


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def manifest_bytes(description: Mapping[str, object]) -> bytes:
    header = {"format_version": FORMAT_VERSION, "checksum": _BLANK, "written_by": f"jaxmp {__version__}"}
    blank = json_bytes({**header, **description})
    return blank.replace(_BLANK.encode(), file_checksum(blank).encode(), 1)


def read_manifest(folder: Path) -> dict[str, Json]:
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. Give the folder that jaxmp.save wrote.")
    if not is_checkpoint(folder):
        raise JaxmpError(
            f"{folder} is not a jaxmp checkpoint: it has no {MANIFEST}. For PyTorch files, use jaxmp.load."
        )
    data = read_bytes(folder / MANIFEST)
    try:
        manifest = parse_json(data, MANIFEST)
    except JaxmpError as error:
        raise DamagedCheckpoint(folder, str(error).partition(". ")[0]) from None
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise DamagedCheckpoint(folder, f"{MANIFEST} has no valid format_version")
    if version > FORMAT_VERSION:
        raise JaxmpError(
            f"{folder} has checkpoint format version {version}, but jaxmp {__version__} reads up to version "
            f"{FORMAT_VERSION}. Upgrade jaxmp to open it."
        )
    recorded = manifest.get("checksum")
    if isinstance(recorded, str):
        verify_file(folder, MANIFEST, data.replace(recorded.encode(), _BLANK.encode(), 1), recorded)
    return manifest
