import pytest

from tcc.compiler.data.classes import choose_spellings, find_class, select_classes, sort_labels
from tcc.runtime.errors import TccError


def test_labels_sort_numerically_or_naturally():
    assert sort_labels(["2", "10", "7", "-1"]) == ("-1", "2", "7", "10")
    assert sort_labels(["plug10", "cam", "plug9"]) == ("cam", "plug9", "plug10")


def test_normalization_ignores_dashes_case_and_final_period():
    labels = ["Web - XSS", "Web \ufffd XSS", "web \N{EN DASH} xss.", "Web \x96 XSS", "C", "C++"]
    assert set(choose_spellings(dict.fromkeys(labels, 1)).values()) == {"Web - XSS", "C", "C++"}


def test_label_uses_most_frequent_spelling():
    assert set(choose_spellings({"BENIGN.": 1, "benign": 9}).values()) == {"benign"}


def test_exact_name_overrides_pattern_and_pattern_overrides_wildcard():
    patterns = {"other": ("*",), "dos": ("DoS*",), "slow": ("dos slowloris",)}
    actual = [find_class(label, patterns) for label in ("Bot", "DoS Hulk", "DoS slowloris")]
    assert actual == ["other", "dos", "slow"]


def test_label_matching_two_classes_raises():
    with pytest.raises(TccError, match="'vpn_email' matches two classes"):
        select_classes(["vpn_email"], {"vpn": ("vpn*",), "email": ("*email",)})


def test_misspelt_class_error_suggests_label():
    with pytest.raises(TccError, match="did you mean `normal`"):
        select_classes(["normal", "scan"], {"ok": ("nromal",), "bad": ("scan",)})
