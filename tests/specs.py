"""Helpers that write and load specs, and collect their diagnostics."""

import pytest

from tcc.dsl.diagnostic import SpecError
from tcc.dsl.load import load_spec

DATA = 'data { source = sessions("captures") }\n'
HEAD = "global_avgpool, dense(classes)"


def write_spec(directory, text, name="spec"):
    path = directory / f"{name}.tcspec"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def load_spec_text(directory, text):
    return load_spec(write_spec(directory, text))


def collect_diagnostics(function, *arguments, **options):
    """Call `function`, and return (marked text, message, hint) for each diagnostic it raises."""
    with pytest.raises(SpecError) as raised:
        function(*arguments, **options)
    return [
        (item.at and item.at.marked_text, item.message, item.hint)
        for item in raised.value.diagnostics
    ]
