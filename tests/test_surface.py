"""The public names, signatures and flags, which are kept for good."""

import inspect
import re
from pathlib import Path

from tests.surface import METHODS, PINNED, exported, surface


def test_the_surface_is_the_pinned_one():
    """A line may gain an optional argument or a choice, but may not go. See CONTRIBUTING.md."""
    assert surface() == PINNED.read_text().splitlines()


def test_everything_public_has_a_docstring_of_its_own():
    methods = {
        f"{owner.__name__}.{name}": getattr(owner, name) for owner, names in METHODS.items() for name in names.split()
    }
    for name, value in (exported() | methods).items():
        own = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
        # A dataclass without one gets its signature.
        assert own and not own.startswith(f"{value.__name__}("), name


def test_the_manual_lists_every_name():
    listed = set(re.findall(r"`(\w+)[`(]", (Path(__file__).parent.parent / "docs" / "api.md").read_text()))
    assert {name.rpartition(".")[2] for name in exported()} - listed == {"models", "nn", "tasks"} - listed
    assert {name for names in METHODS.values() for name in names.split() if "__" not in name} <= listed
