"""Tests that a report's content matches its build."""

import re
from itertools import combinations

import pytest
from attrs import evolve

from tcc import Build
from tcc.compiler.data.audit import Leak
from tcc.compiler.metrics import compute_scores
from tcc.pipeline.builds import load_build
from tcc.report.build import render_cascade, render_firmware
from tcc.report.resources import compute_memory_regions


def get_summary_html(page):
    return page[page.index("<body>") : page.index("<nav")]


def test_arenas_match_c_and_live_buffers_are_disjoint(project):
    arenas = load_build(project / "cascade").measured.arenas
    sources = sorted((project / "cascade").glob("*_piece?.c"))
    for arena, source in zip(arenas, sources, strict=True):
        declared_bytes = int(re.search(r"int8_t bytes\[(\d+)\]", source.read_text("utf-8"))[1])
        assert (
            max((buffer.offset + buffer.size_bytes for buffer in arena.buffers), default=4)
            == declared_bytes
        )
        cells = [
            {
                (step, buffer.offset + index)
                for span in buffer.spans
                for step in range(*span)
                for index in range(buffer.size_bytes)
            }
            for buffer in arena.buffers
        ]
        assert all(cells)
        assert all(
            left_cells.isdisjoint(right_cells) for left_cells, right_cells in combinations(cells, 2)
        )


def test_flash_sections_sum_to_firmware_size(project):
    manifest = load_build(project / "firmware").manifest
    (_, _, flash_sections), _ = compute_memory_regions(manifest.measured, manifest.target)
    size_bytes = (project / "firmware/firmware.bin").stat().st_size
    assert sum(flash_sections.values()) == pytest.approx(size_bytes, abs=8)


def test_summary_shows_accuracy_warnings(project):
    manifest = load_build(project / "firmware").manifest
    assert "majority class." not in get_summary_html(render_firmware(manifest))
    majority_scores = compute_scores([0] * 90 + [1] * 5 + [2] * 5, [0] * 100, manifest.classes)
    audit = evolve(
        manifest.learned.audit, leaks=(Leak("port\udc80", "id", "it tells", "accepted"),)
    )
    metrics = evolve(manifest.learned.metrics, int8=majority_scores, split="validation")
    training_summary = evolve(manifest.learned, audit=audit, metrics=metrics)
    manifest = evolve(manifest, learned=training_summary, findings=())
    findings = Build(project, manifest).findings
    summary = get_summary_html(render_firmware(evolve(manifest, findings=findings)))
    assert "a leak was kept: port\\udc80 (it tells)" in summary
    assert "majority class." in summary
    assert "<code>class_weights = balanced</code>" in summary
    assert "There is no test data" in summary
    findings = " ".join(findings)
    assert "a leak was kept" in findings
    assert "majority class." in findings


def test_cascade_heading_reports_exceeded_limit(project):
    manifest = load_build(project / "cascade").manifest
    assert "keeps within its limits" in get_summary_html(render_cascade(manifest))
    over_limit_manifest = evolve(
        manifest,
        cascade=evolve(manifest.cascade, goals=evolve(manifest.goals, limits={"latency": 1e-9})),
    )
    assert "goes over a limit" in get_summary_html(render_cascade(over_limit_manifest))
