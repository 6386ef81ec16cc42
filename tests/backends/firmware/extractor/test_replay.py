import numpy as np
import pytest

from tcc.backends.firmware.extractor.replay import SessionVerdict, find_mismatches

SCORES = np.array([[5, -5], [-9, 9]], np.int8)
FIRST, SECOND = SessionVerdict(0, 0, "full", (5, -5)), SessionVerdict(1, 1, "flushed", (-9, 9))


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([FIRST, SECOND], []),
        ([FIRST], [1]),
        ([FIRST, FIRST, SECOND], [0]),
        ([FIRST, SECOND, SessionVerdict(2, 0, "full", (5, -5))], [2]),
        ([FIRST, SessionVerdict(1, 1, "flushed", (-9, 8))], [1]),
    ],
    ids=["equal", "missing", "twice", "extra", "one step off"],
)
def test_find_mismatches_requires_one_matching_verdict(verdicts, expected):
    assert find_mismatches(verdicts, SCORES) == expected
