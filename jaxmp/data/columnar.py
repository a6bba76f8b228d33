"""The rows of Parquet and Arrow files, as the JSON values that they were made from."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from jaxmp.data.files import check_file
from jaxmp.errors import JaxmpError

if TYPE_CHECKING:  # both are slow to import
    import pyarrow as pa

    from jaxmp.types import Json

COLUMNAR = (".parquet", ".arrow")
_ROWS_AT_ONCE = 256


def read_rows(path: Path) -> Iterator[dict[str, Json]]:
    import pyarrow as pa

    check_file(path)
    try:
        with path.open("rb") as file:
            for batch in _batches(file, path.suffix.lower()):
                row_type = pa.struct(batch.schema)
                yield from (_as_json(row, row_type) for row in batch.to_pylist())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise JaxmpError(f"{path} cannot be read ({error!s:.200}). Copy or export it again.") from None


def _batches(file: BinaryIO, kind: str) -> Iterator[pa.RecordBatch]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == ".arrow":  # the `datasets` library writes Arrow's stream format
        return iter(pyarrow.ipc.open_stream(file))
    return pyarrow.parquet.ParquetFile(file, page_checksum_verification=True).iter_batches(_ROWS_AT_ONCE)


def _as_json(value: Json, kind: pa.DataType) -> Json:
    """A struct has the fields of every row, so a null field is one that this row never had."""
    import pyarrow as pa

    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        return {name: _as_json(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if isinstance(kind, pa.MapType):
        return {name: _as_json(item, kind.item_type) for name, item in value}
    if isinstance(value, list) and pa.types.is_nested(kind):
        return [_as_json(item, kind.value_type) for item in value]
    return value
