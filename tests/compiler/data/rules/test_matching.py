from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from random import Random

import numpy as np
import pytest

from tcc.compiler.data.rules.conditions import parse_rule
from tcc.compiler.data.rules.events import CapturedEvents, TextField
from tcc.compiler.data.rules.matching import match_rules
from tcc.runtime.inputs.label_rules import CaptureRules, LabelRule
from tcc.runtime.traffic.extraction import EVENT, format_events

HOSTS = {
    4: ["10.0.0.1", "10.0.0.2", "10.0.1.1", "32.1.13.184"],  # the last has the bits of 2001:db8::
    6: ["2001:db8::1", "2001:db8::1:1", "2001:db8:0:1::1", "fe80::1"],
}
NETWORKS = [*HOSTS[4], *HOSTS[6], "10.0.0.0/24", "10.0.0.9/8", "0.0.0.0/0", "::/0"]
NETWORKS += ["2001:db8::/32", "2001:db8::/64", "2001:db8::/63", "2001:db8::/112"]
NAMES = ["", "a.example.com", "b.a.example.com", "example.com", "notexample.com", "example.org"]
VALUES = {
    **dict.fromkeys(("address", "client", "server"), NETWORKS),
    **dict.fromkeys(("port", "client_port", "server_port"), ("80", "79-81", "81-65535", "0-443")),
    "protocol": ["6", "17"],
    "server_name": ["*.Example.com", "example.com", "*example*", "*.com", "?.example.com", "*"],
}


def create_events(count, rng):
    records = np.zeros(count, EVENT)
    for record in records:
        record["version"], record["protocol"] = rng.choice([4, 6]), rng.choice([6, 17])
        record["start_ns"] = rng.randrange(20) * 10**9
        for end in ("source", "destination"):
            packed = ip_address(rng.choice(HOSTS[record["version"]])).packed
            record[end] = np.frombuffer(packed.ljust(16, b"\0"), ">u4")
            record[f"{end}_port"] = rng.choice([78, 80, 81, 443, 444, 65535])
    names = TextField(NAMES, np.array(rng.choices(range(len(NAMES)), k=count)))
    return CapturedEvents(records, TextField(["a.pcap"], np.zeros(count, int)), names)


def is_match(event, name, text):
    ends = {"c": ["source"], "s": ["destination"]}.get(name[0], ["source", "destination"])
    if name in ("start", "end"):
        return (event["start"] >= int(text)) == (name == "start")
    if name == "server_name":
        return bool(event["name"]) and fnmatchcase(event["name"], text.lower())
    if name == "protocol":
        return event["protocol"] == {"6": "tcp", "17": "udp"}[text]
    if name.endswith("port"):
        low, high = int(text.split("-")[0]), int(text.split("-")[-1])
        return any(low <= event[f"{end}_port"] <= high for end in ends)
    return any(ip_address(event[end]) in ip_network(text, strict=False) for end in ends)


@pytest.mark.parametrize("seed", range(8))
def test_matches_equal_a_test_of_every_pair(seed):
    rng = Random(seed)
    events, rules = create_events(150, rng), []
    for _ in range(8):
        names = rng.sample(list(VALUES), rng.randrange(1, 4))
        conditions = {name: tuple(rng.sample(VALUES[name], rng.choice([1, 2]))) for name in names}
        if rng.random() < 0.5:
            conditions |= {"start": (str(rng.randrange(9)),), "end": (str(rng.randrange(9, 21)),)}
        rules.append(LabelRule("", conditions))
    columns = format_events(events.records) | {"name": np.array(NAMES)[events.server_names.indices]}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def matches_rule(row, rule):
        conditions = rule.conditions.items()
        return all(any(is_match(row, name, text) for text in texts) for name, texts in conditions)

    expected = [[i for i, rule in enumerate(rules) if matches_rule(row, rule)] for row in rows]
    parsed_rules = [parse_rule(rule, CaptureRules()) for rule in rules]
    matches = match_rules(events, parsed_rules, np.arange(len(rules)))
    extremes = [[min(indices, default=-1), max(indices, default=-1)] for indices in expected]
    assert matches.get_event_rules().T.tolist() == extremes
    assert set(np.flatnonzero(matches.is_rule_used)) == set().union(*expected)


def test_overlapping_rules_do_not_enumerate_their_pairs():
    events = create_events(1, Random(0))
    records = events.records.repeat(200_000)
    records["start_ns"] = np.arange(len(records)) * 10**9
    rules = [LabelRule("", {"start": (str(second),)}) for second in range(10_000)]
    parsed_rules = [parse_rule(rule, CaptureRules()) for rule in rules]
    events = CapturedEvents(records, events.files, events.server_names)
    _, highest = match_rules(events, parsed_rules, np.arange(len(rules))).get_event_rules()
    assert (highest == np.arange(len(records)).clip(max=len(rules) - 1)).all()  # of 2e9 pairs
