"""Tests every kind of report in a browser, at a phone's width."""

import pytest

from tcc.pipeline.builds import load_build
from tcc.report.build import render_cascade, render_firmware
from tests.report.browser import CHROMIUM, PHONE_WIDTH, inspect_at_phone_width
from tests.report.large import RELEASED, create_large_manifest, render_long_search
from tests.report.names import CLASSES, FILES, SPEC_NAME

NAMES = [*CLASSES.values(), SPEC_NAME]
EXPECTED_TEXT = {
    "firmware": [*NAMES, "emulated", "gradient boosting", "The arena's buffers"],
    "cascade": [*NAMES, "Exit <u>*/", "Reliability", "The arena's buffers", "dense_3"],
    "firmware-scores": [*NAMES, *FILES, "when built"],
    "cascade-scores": [SPEC_NAME, *FILES, "when built"],
    "large": [*CLASSES.values(), "устройство 96", "most expensive", "most frequent errors"],
    "search": [CLASSES["normal"], "Finalists"],
    "released-firmware": ["conv_1", "the whole firmware takes"],
    "released-cascade": ["Reliability", "cloud.onnx"],
}


@pytest.fixture(scope="module")
def pages(project, tmp_path_factory):
    manifest = load_build(project / "firmware").manifest
    build_names = "firmware", "cascade"
    return {
        **{kind: (project / kind / "report.html").read_text("utf-8") for kind in build_names},
        **{f"{kind}-scores": (project / f"{kind}.html").read_text("utf-8") for kind in build_names},
        "large": render_firmware(create_large_manifest(manifest, tmp_path_factory.mktemp("large"))),
        "search": render_long_search(),
        "released-firmware": render_firmware(load_build(RELEASED / "firmware").manifest),
        "released-cascade": render_cascade(load_build(RELEASED / "cascade").cascade),
    }


@pytest.fixture(scope="module")
def inspections(pages, tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    return inspect_at_phone_width(pages, tmp_path_factory.mktemp("browser"))


@pytest.mark.parametrize("name", EXPECTED_TEXT)
def test_page_fits_phone_fetches_nothing_and_escapes_names(inspections, name):
    page = inspections[name]
    assert page["overflowing"] == []
    assert page["width"] <= PHONE_WIDTH
    assert page["fetched"] == []
    assert set(page["links"]) == {"data:,", *(f"#{anchor}" for anchor in page["ids"])}
    assert not {"script", "img", "u"} & set(page["tags"])
    assert [attribute for attribute in page["attributes"] if attribute.startswith("on")] == []
    assert [text for text in EXPECTED_TEXT[name] if text not in page["text"]] == []


def test_pages_stay_under_400_kb(pages):
    assert max(len(page.encode()) for page in pages.values()) < 400_000
