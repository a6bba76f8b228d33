"""Which cases of a parametrised test `make test` leaves out."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def first_is_quick(*cases):
    return [cases[0], *(slow(*_values(case)) for case in cases[1:])]


def grid(cases, quick):
    """All of `cases` but the `quick` ones are slow."""
    assert set(quick) <= set(cases)
    return [case if case in quick else slow(*_values(case)) for case in cases]


def _values(case):
    return case if isinstance(case, tuple) else (case,)
