import pytest
from attrs import evolve

import tcc
from tcc.compiler.data.audit import LabelConflict, LabelReport, UnusedRule
from tcc.report.build import render_build
from tests.report.names import COLUMNS


@pytest.mark.parametrize("name", ["firmware", "cascade"])
def test_build_shows_the_informative_column(project, name):
    importance = tcc.open_build(project / name).manifest.importance
    names = [part.name for part in importance.parts if part.is_significant]
    assert names == [COLUMNS["size"].replace("\n", "")]
    assert 'id="importance"' in (project / name / "report.html").read_text()


def test_label_report_escapes_its_text(project):
    manifest, text = tcc.open_build(project / "firmware").manifest, "<blink>"
    counts = "event_count", "rule_count", "unmatched_count", "conflict_count", "unused_rule_count"
    report = LabelReport(
        **dict.fromkeys(counts, 2),
        table=text,
        event_name="flow",
        default=None,
        unmatched_destinations={text: 2},
        unmatched_examples=(text,),
        conflicts=(LabelConflict((text, text), (text, text), 2, (text,)),),
        unused_rules=(UnusedRule(text, text),),
        diagnoses=(),
    )
    summary = evolve(manifest.learned, audit=evolve(manifest.audit, label_rules=report))
    page = render_build(evolve(manifest, learned=summary))
    assert page.count("&lt;blink&gt;") == 10
    assert text not in page
