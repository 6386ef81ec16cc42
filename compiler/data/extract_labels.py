"""Label the samples that `tcc extract --labels` saves."""

from collections.abc import Mapping
from os.path import commonpath
from pathlib import Path

from tcc.compiler.data.label_overrides import override_labelling
from tcc.compiler.data.rules.labelling import match_events
from tcc.compiler.data.rules.summary import check_labelled, describe_report, summarize_matches
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.representation import Labelling
from tcc.runtime.traffic.extract import EventLabeller, EventLabels
from tcc.runtime.traffic.extraction import Extraction
from tcc.runtime.traffic.options import Options


def create_event_labeller(
    path: Path, column: str | None, captures: list[Path], options: Options
) -> EventLabeller:
    """Load the rules in `path`, and return a function that applies them to `captures`."""
    if not (rules := override_labelling(Labelling(), path, column).rules):
        raise TccError(f"--labels {path} must have rules or a connection table in its `labels`")
    root = Path(commonpath([capture.absolute() for capture in captures]))

    def label_events(extractions: Mapping[Path, Extraction]) -> EventLabels:
        matches = match_events(extractions, root, rules, options)
        check_labelled(matches, root)
        labels = matches.compute_labels().fill_null("").to_numpy().astype(str)
        return labels, list(describe_report(summarize_matches([matches])))

    return label_events
