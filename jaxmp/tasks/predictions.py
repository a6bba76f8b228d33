"""The rows of a file of predictions."""

from collections.abc import Mapping


def with_results(row: Mapping[str, object], results: Mapping[str, object]) -> dict[str, object]:
    """The example's own fields, and then `results`. A field whose name a different result takes gets the ending .1."""
    kept: dict[str, object] = {}
    for name, value in row.items():
        is_taken = name in results and str(results[name]) != str(value).strip()
        while is_taken:
            name += ".1"
            is_taken = name in row or name in results
        kept[name] = value
    return kept | dict(results)
