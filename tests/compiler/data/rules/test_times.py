from datetime import UTC, datetime

import pytest

from tcc.compiler.data.rules.times import parse_time, parse_time_zone
from tcc.runtime.errors import TccError

EXPECTED_NS = int(datetime(2017, 7, 5, 12, 47, tzinfo=UTC).timestamp()) * 10**9
HALIFAX = parse_time_zone("America/Halifax")


@pytest.mark.parametrize(
    "text",
    [
        *("2017-07-05 09:47", "2017-07-05T12:47:00Z", "2017/07/05 9:47", "05.07.2017 09:47"),
        *("5 July 2017 9:47 am", "Wednesday, July 5, 2017 9:47", "2017-07-05 12:47 UTC"),
        *("2017-07-05 15:47 UTC+3", "2017-07-05 18:17 +0530", "2017-07-05 14:47 Europe/Prague"),
        *("Jul 5 2017 2:47 PM +02:00", "20170705094700", "1499258820", "1499258820000"),
    ],
)
def test_each_format_parses_to_the_same_time(text):
    assert parse_time(text, HALIFAX) == EXPECTED_NS


@pytest.mark.parametrize("text", ["2017-07-05", "2017-07-05 24:00", "5 July 2017"])
def test_end_includes_the_whole_day(text):
    assert parse_time(text, UTC, is_end=True) == parse_time("2017-07-06", UTC)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5/7/2017 9:47", "day and month .* are ambiguous"),
        ("July 5 9:47", "lacks a year"),
        ("9:47", "lacks a year"),
        ("2017-07-05 09:47 EST", "unknown time zone 'EST'"),
        ("2017-11-05 01:30", "occurs twice or never"),
        ("2017-03-12 02:30", "occurs twice or never"),
        ("2017-13-45", "invalid time"),
        ("noon", "invalid time"),
    ],
)
def test_ambiguous_time_is_rejected(text, message):
    with pytest.raises(TccError, match=message):
        parse_time(text, HALIFAX)
