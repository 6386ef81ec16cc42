import pytest

from tcc.runtime.errors import TccError
from tcc.runtime.offload.address import PASSWORD_VARIABLE, TlsFiles, parse_address, parse_addresses
from tests.cli.harness import get_cli_error


@pytest.fixture(autouse=True)
def _unset_password(monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("amqp://localhost", ("localhost:5672", "/", "guest", "guest")),
        ("amqp://guest:guest@127.0.0.1:5673/%2F\n", ("127.0.0.1:5673", "/", "guest", "guest")),
        ("amqps://a%40b:p%2Fq:r@[::1]/site", ("[::1]:5671", "site", "a@b", "p/q:r")),
    ],
)
def test_url_is_parsed_per_amqp_specification(url, expected):
    address = parse_address(url)
    assert (str(address), address.virtual_host, address.user, address.password) == expected


def test_list_is_split_only_before_a_scheme():
    addresses = parse_addresses(["amqp://a:b,c@one, amqps://two", "amqp://three", "amqps://two"])
    assert list(map(str, addresses)) == ["one:5672", "two:5671", "three:5672"]
    assert addresses[0].password == "b,c"


def test_query_string_sets_options():
    address = parse_address("amqps://localhost?cacertfile=my%20ca.pem&heartbeat=30")
    assert (address.tls, address.heartbeat_seconds) == (TlsFiles(cacertfile="my ca.pem"), 30)


def test_password_is_read_from_environment(monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, "se/cr#et")
    address = parse_address("amqp://sensor@localhost")
    assert address.password == "se/cr#et"
    assert "se/cr" not in repr(address)


@pytest.mark.parametrize(
    ("url", "hint"),
    [
        ("sensor:secret@localhost", "must have the form"),
        ("http://sensor:secret@localhost", "must have the form"),
        ("amqp://sensor:secret", "must have the form"),
        ("amqp://sensor:123/secret@localhost", "%2F"),
        ("amqp://sensor:123?secret@localhost", "%3F"),
        ("amqp://sensor:123#secret@localhost", "%23"),
        ("amqp://sensor:[secret@localhost", "must have the form"),
        ("amqp://sensor:secret@a..b", "must have the form"),
        ("amqp://sensor:secret@one,two", "a whole URL for each"),
        ("amqp://sensor@localhost", PASSWORD_VARIABLE),
        ("amqp://localhost?password=secret", "unknown query parameter"),
        ("amqps://localhost?verify=verify_none", "unknown query parameter"),
        ("amqp://localhost?cacertfile=ca.pem", "amqps://"),
        ("amqp://localhost?heartbeat=0", "from 1 to 3600"),
    ],
)
def test_invalid_url_error_omits_password(url, hint):
    with pytest.raises(TccError, match=hint) as raised:
        parse_address(url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("command", ["cloud", "edge"])
def test_positional_url_error_omits_password(capsys, command):
    message = get_cli_error(capsys, command, "build", "amqp://sensor:secret@localhost")
    assert message == "error: a broker URL must be the value of --broker\n"
