"""Gives labelled rows the verdicts that `tcc classify` gives them."""

import numpy as np
from attrs import frozen

from tcc.compiler.data.scoring import LabelledFiles
from tcc.runtime.inference.classifier import Classifier
from tcc.runtime.inference.predictor import apply_exit_rule
from tcc.runtime.inference.tracking import ThresholdTracker
from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.inputs.representation import Inputs


@frozen(eq=False)
class LabelledVerdicts:
    """Verdicts that reject only for low confidence, keyed like the fields of `LabelledFiles`."""

    files: dict[str, Verdicts]
    unknown: dict[str, Verdicts]


def classify_labelled_files(classifier: Classifier, data: LabelledFiles) -> LabelledVerdicts:
    """Classify the rows of `data`. Tracked thresholds also see its rows that are not scored."""
    if stream := data.stream:
        files = classifier.apply_exit_rule(stream.batches)
        verdicts = Verdicts.join_batches([file.verdicts for file in files])
        return LabelledVerdicts(
            {
                name: verdicts.select_rows(np.concatenate(stream.file_rows[name]))
                for name in data.files
            },
            {
                label: verdicts.select_rows(np.concatenate(stream.unknown_rows[label]))
                for label in data.unknown
            },
        )

    def classify_inputs(inputs: Inputs) -> Verdicts:
        manifest, is_unusable = classifier.manifest, np.zeros(len(inputs), np.bool_)
        tracker = ThresholdTracker(manifest)
        return apply_exit_rule(manifest, classifier.models, tracker, inputs, is_unusable)

    return LabelledVerdicts(
        {name: classify_inputs(rows.inputs) for name, rows in data.files.items()},
        {label: classify_inputs(inputs) for label, inputs in data.unknown.items()},
    )
