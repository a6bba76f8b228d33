"""Opening a checkpoint or a run by its path, or by its URL on an object store."""

import shutil
from pathlib import Path

from jaxmp.checkpoint import remote
from jaxmp.checkpoint.manifest import is_checkpoint
from jaxmp.checkpoint.runs import CHECKPOINTS, RECORD, is_run
from jaxmp.paths import PathName
from jaxmp.stores import objects
from jaxmp.stores.mirror import is_mirror, place


def fetched(name: PathName) -> Path:
    """`place(name)`. If that is a checkpoint or a run on a store, its mirror gets all but the arrays and the logs."""
    folder = place(name)
    if not is_mirror(folder):
        return folder
    run = folder.parent.parent if folder.parent.name == CHECKPOINTS and folder.name.isdecimal() else folder
    if is_mirror(run) and objects.exists(run / RECORD):
        objects.download(run / RECORD)
        shutil.rmtree(run / CHECKPOINTS, ignore_errors=True)
        objects.for_each(remote.fetch, [path for path in objects.entries(run / CHECKPOINTS) if path.name.isdecimal()])
    if not is_run(folder) and not is_checkpoint(folder):
        remote.fetch(folder)
        if not is_checkpoint(folder):
            remote.check_not_being_replaced(folder)
    return folder
