"""Importing the dependencies that would change the process's logging, or import PyTorch."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def root_logger_kept() -> Iterator[None]:
    """Orbax and Grain give the root logger a handler, after which a user's `logging.basicConfig` does nothing."""
    handlers = logging.root.handlers[:]
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers


def import_quietly(name: str) -> ModuleType:
    """Import a module, and leave the root logger as it was."""
    with root_logger_kept():
        return importlib.import_module(name)


def import_without_torch(name: str) -> ModuleType:
    """tensorboardX imports PyTorch if it can, for its type annotations. That takes seconds."""
    if name in sys.modules or "torch" in sys.modules:
        return importlib.import_module(name)
    sys.modules["torch"] = None  # type: ignore[assignment]  # None makes an import fail
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["torch"]
