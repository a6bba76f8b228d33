"""Finds the packages. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

# models/ and converters/ are installed under jaxmp, because most users have a `models/` of their own.
FOLDERS = {"jaxmp": "jaxmp", "jaxmp.converters": "converters", "jaxmp.models": "models"}

packages = {
    ".".join((root, *init.parent.relative_to(folder).parts))
    for root, folder in FOLDERS.items()
    for init in Path(folder).rglob("__init__.py")
}
setup(packages=sorted(packages), package_dir=FOLDERS)
