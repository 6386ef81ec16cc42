from importlib.resources import files
from pathlib import Path

import numpy as np

from tcc.examples.recorder.clients import CLIENTS
from tcc.runtime.traffic.discovery import label_captures
from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.read import read_labelled_captures

LABELS = label_captures(Path(str(files("tcc.examples"))) / "captures")


def test_each_class_has_over_200_distinct_sessions():
    extractions = read_labelled_captures(LABELS, SessionOptions())
    assert set(LABELS.values()) == set(CLIENTS)
    for name in CLIENTS:
        samples = np.concatenate(
            [extractions[path].samples for path in LABELS if LABELS[path] == name]
        )
        assert len(np.unique(samples, axis=0)) > 200


def test_captures_are_small_and_contain_no_paths_or_keys():
    data = b"".join(path.read_bytes() for path in LABELS)
    assert len(data) < 2_000_000
    assert not [
        text for text in (b"/home/", b"/root", b"/run/", b"/tmp/", b"PRIVATE") if text in data
    ]
