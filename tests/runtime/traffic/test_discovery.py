import gzip

import pytest

from tcc.runtime.errors import TccError
from tcc.runtime.traffic.discovery import collect_captures, label_captures
from tcc.runtime.traffic.options import SessionOptions
from tcc.runtime.traffic.read import read_labelled_captures
from tests.runtime.traffic import wire
from tests.runtime.traffic.network import find_captures

WEB_CAPTURE = wire.build_pcap([wire.build_request(b"GET /")])


def write_files(root, *names, data=WEB_CAPTURE):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def index_by_name(labels):
    return {path.name: label for path, label in labels.items()}


def test_find_captures_detects_content_and_skips_other_files(tmp_path):
    write_files(tmp_path, "dump.1", "deep/er/no suffix", ".hidden.pcap", "__MACOSX/a.pcap")
    write_files(tmp_path, "z.bin", data=gzip.compress(WEB_CAPTURE))
    write_files(tmp_path, "README.md", "._a.pcap", "broken.PCAP", data=b"something else")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    names = [path.name for path in find_captures(tmp_path)]
    assert names == ["broken.PCAP", "no suffix", "dump.1", "z.bin"]


def test_class_label_is_top_level_directory(tmp_path):
    write_files(tmp_path, "root/kaméra 1/monday/a", "elsewhere/b")
    (tmp_path / "root/plug").symlink_to(tmp_path / "elsewhere")
    assert index_by_name(label_captures(tmp_path / "root")) == {"a": "kaméra 1", "b": "plug"}


def test_class_pattern_matches_whole_name_or_path(tmp_path):
    write_files(tmp_path, "email1.pcap", "vpn_email1.pcap", "x/Skype.pcap")
    labels = label_captures(tmp_path, {"mail": "email*", "vpn": ["vpn_*", "x/skype*"]})
    assert index_by_name(labels) == {
        "email1.pcap": "mail",
        "vpn_email1.pcap": "vpn",
        "Skype.pcap": "vpn",
    }


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (
            {"mail": "*email*", "vpn": "vpn*"},
            "vpn_email matches the patterns of both `mail` and `vpn`",
        ),
        ({"chat": "chat*"}, "vpn_email matches no class"),
        ({"all": "*", "chat": "chat*"}, "no capture of the class `chat`"),
        (None, "vpn_email has no class"),
    ],
)
def test_label_captures_rejects_ambiguous_or_missing_labels(tmp_path, patterns, message):
    write_files(tmp_path, "vpn_email")
    with pytest.raises(TccError, match=message):
        label_captures(tmp_path, patterns)


def test_class_without_sessions_raises_error_with_skip_reasons(tmp_path):
    write_files(tmp_path, "web/a")
    write_files(
        tmp_path,
        "quiet/a",
        "quiet/b",
        data=wire.build_pcap([wire.build_request(), wire.build_request(b"?", ports=(9, 53))]),
    )
    with pytest.raises(
        TccError, match=r"`quiet` has no usable .* 2 without payload, 2 housekeeping"
    ):
        read_labelled_captures(label_captures(tmp_path), SessionOptions())


def test_collect_captures_labels_all_files_or_none(tmp_path):
    write_files(tmp_path, "web/a", "mail/b")
    assert index_by_name(collect_captures([tmp_path]).labels) == {"a": "web", "b": "mail"}
    files = collect_captures([tmp_path / "web", tmp_path / "web/a"])
    assert (files.paths, files.labels) == ([tmp_path / "web/a"], {})
