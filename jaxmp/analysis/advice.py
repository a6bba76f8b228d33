"""The warnings of `check`: what wastes memory or traffic on a mesh, although the results are right."""

import math
from collections.abc import Iterator

from jaxmp.analysis.observe import Observed
from jaxmp.analysis.render import size
from jaxmp.errors import some
from jaxmp.nn.paths import general_path

# A replicated parameter is worth a warning if it is large, or if it is a large share of the model and not tiny.
_LARGE_BYTES = 2**28
_LARGE_SHARE = 0.05
_TINY_BYTES = 2**16


def warnings_of(observed: Observed) -> list[str]:
    return [
        *observed.mesh_warnings,
        *_replicated_weights(observed),
        *_unused_weights(observed),
        *_gathered_logits(observed),
    ]


def _replicated_weights(observed: Observed) -> Iterator[str]:
    devices = observed.explanation.mesh["model"]
    if devices == 1:
        return
    least = min(_LARGE_BYTES, max(_TINY_BYTES, _LARGE_SHARE * observed.explanation.bytes))
    for weight in observed.explanation.parameters:
        if weight.bytes >= least and not weight.is_split_over("model"):
            remedy = weight.note or "To split it, name its axes with jaxmp.nn.param, or use a layer of jaxmp.nn."
            yield (
                f"{weight.path} ({size(weight.bytes)}) is replicated on all {devices} devices of the model axis. "
                f"{remedy}"
            )


def _unused_weights(observed: Observed) -> Iterator[str]:
    if observed.skipped or not observed.untouched:  # a skipped step leaves every weight untouched
        return
    paths = list(dict.fromkeys(general_path(f"params.{path}") for path in observed.untouched))
    yield f"{some(paths, 8)} is trainable but got no gradient. Remove it, or leave it out with trainable=."


def _gathered_logits(observed: Observed) -> Iterator[str]:
    """At most one warning, for the costliest all-gather of logits."""
    tables = [weight for weight in observed.explanation.parameters if "vocab" in weight.axes]
    vocabularies = [table.shape[table.axes.index("vocab")] for table in tables]
    row_sizes = {math.prod(table.shape) // rows for table, rows in zip(tables, vocabularies, strict=True)}
    shards = observed.placement.ways("vocab")

    def is_logits(shape: tuple[int, ...]) -> bool:
        for length in shape:
            # XLA pads a vocabulary that does not divide.
            is_vocabulary = any(rows <= length < rows + shards for rows in vocabularies)
            # The all-gather of an embedding table itself has the table's other dimensions.
            if is_vocabulary and math.prod(shape) // length not in row_sizes:
                return True
        return False

    for collective in observed.collectives:
        joins_vocabulary = any(map(collective.crosses, observed.placement.mesh_axes("vocab")))
        if collective.kind == "all-gather" and joins_vocabulary and is_logits(collective.shape):
            yield (
                f"An all-gather puts vocabulary-sized logits, {collective}, on every device. jaxmp.nn.cross_entropy "
                "needs only sums by token; top_k, sort and indexing along the vocabulary gather it."
            )
            return
