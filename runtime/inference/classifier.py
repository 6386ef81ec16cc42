"""Classifies files or in-memory events with a firmware build or a cascade."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from tcc.runtime.artifact.manifest import Manifest
from tcc.runtime.inference.event_order import FileVerdicts, fill_verdicts
from tcc.runtime.inference.exit_rule import Floats, Mode, compute_predictions, find_accepting_exits
from tcc.runtime.inference.predictor import (
    apply_exit_rule,
    predict_all_exits,
    predict_verdicts,
    reject_unknown_events,
)
from tcc.runtime.inference.rejected import RejectedExport
from tcc.runtime.inference.tier_model import TierModel
from tcc.runtime.inference.tracking import ThresholdTracker
from tcc.runtime.inference.unknown import UnknownScores
from tcc.runtime.inference.verdicts import Verdicts
from tcc.runtime.inputs.batch import InputBatch, describe_damage, find_unusable_events
from tcc.runtime.inputs.encoding import encode_batch, read_inputs
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.in_memory import Events, convert_events
from tcc.runtime.inputs.representation import Inputs
from tcc.runtime.traffic.options import SessionTableOptions


@frozen(eq=False)
class Classifier:
    """Classifies events and files with a build's models. Calls share no tracked thresholds."""

    manifest: Manifest
    features: Features
    models: Sequence[TierModel]

    def read_batches(self, paths: Sequence[Path]) -> Iterator[InputBatch]:
        # A cascade takes raw inputs, since its graph scales a table's columns.
        return read_inputs(self.features, *paths, raw=self.manifest.is_cascade)

    def encode_events(self, events: Events) -> InputBatch:
        shard = convert_events(events, self.features)
        return encode_batch(self.features, shard, raw=self.manifest.is_cascade)

    def apply_exit_rule(
        self, batches: Iterable[InputBatch], mode: Mode = "cascade"
    ) -> Iterator[FileVerdicts]:
        """Yield verdicts that reject only for low confidence, for `batches` as one stream."""
        manifest = self.manifest
        predict = partial(apply_exit_rule, manifest, self.models, ThresholdTracker(manifest, mode))

        # Flows finish in the order in which they start.
        is_reordered = manifest.tracking and isinstance(
            self.features.extractor, SessionTableOptions
        )

        def create_file(batch: InputBatch) -> FileVerdicts:
            is_unusable = find_unusable_events(self.features, batch.damage, len(batch.inputs))
            if is_reordered:
                return FileVerdicts(
                    batch, is_unusable, Verdicts.allocate_rows(len(batch.inputs), manifest)
                )
            return FileVerdicts(batch, is_unusable, predict(batch.inputs, is_unusable))

        files = map(create_file, batches)
        return fill_verdicts(files, predict) if is_reordered else files

    def classify_events(self, events: Events, mode: Mode) -> Verdicts:
        [file] = self.apply_exit_rule([self.encode_events(events)], mode)
        batch, is_unusable, verdicts = file.batch, file.is_unusable, self._finalize_verdicts(file)
        causes = describe_damage(batch.damage, is_unusable)
        warnings = (f"rejected incomplete events, since {causes}",) if causes else ()
        return evolve(verdicts, warnings=(*batch.warnings, *warnings))

    def classify_files(
        self, paths: Sequence[Path], mode: Mode, rejected_path: Path | None
    ) -> Iterator[Verdicts]:
        """Yield the verdicts of each file, then write the rejected events to `rejected_path`."""
        export = RejectedExport(rejected_path, self.features) if rejected_path else None
        for file in self.apply_exit_rule(self.read_batches(paths), mode):
            batch, verdicts = file.batch, self._finalize_verdicts(file)
            if export and len(verdicts):
                export.add_batch(batch, verdicts.rejected)
            events = batch.extraction.events if batch.extraction else None
            source = len(verdicts), batch.path, events
            warnings = _list_warnings(batch, file.is_unusable)
            yield evolve(verdicts, sources=(source,), warnings=warnings)
        if export:
            export.write_file()

    def predict_exits(self, inputs: Inputs) -> tuple[Floats, Floats]:
        """Return the logits and probabilities of every exit, each (exits, events, classes)."""
        manifest = self.manifest
        return predict_all_exits(manifest.tiers, self.models, inputs, len(manifest.classes))

    def compute_unknown_scores(self, inputs: Inputs) -> UnknownScores | None:
        """Return each event's score, which exceeds 1 if it is unknown, or None without the rule."""
        if not self.manifest.unknown:
            return None
        return predict_verdicts(self.manifest, self.models, inputs).unknown_score

    def predict_probabilities(self, inputs: Inputs, exit_name: str | None = None) -> Floats:
        """Return the class probabilities at `exit_name`, or else at each event's deciding exit."""
        _, probabilities = self.predict_exits(inputs)
        if exit_name or len(probabilities) == 1:
            return np.array(probabilities[self.manifest.exits.index(exit_name) if exit_name else 0])
        thresholds = self.manifest.get_threshold_array()
        exits = find_accepting_exits(*compute_predictions(probabilities), thresholds)
        return probabilities[np.minimum(exits, len(thresholds) - 1), np.arange(len(inputs))]

    def predict_batches(
        self, batches: Iterable[InputBatch], exit_name: str | None
    ) -> Iterator[Floats]:
        """Yield the class probabilities for `batches`, which are uniform for an unusable event."""
        if exit_name or not self.manifest.tracking:
            for batch in batches:
                yield self._mask_unusable(
                    batch, self.predict_probabilities(batch.inputs, exit_name)
                )
            return
        for file in self.apply_exit_rule(batches):
            _, probabilities = self.predict_exits(file.batch.inputs)
            rows = np.arange(len(file.verdicts))
            yield self._mask_unusable(file.batch, probabilities[file.verdicts.exit, rows])

    def _mask_unusable(self, batch: InputBatch, probabilities: Floats) -> Floats:
        is_unusable = find_unusable_events(self.features, batch.damage, len(probabilities))
        probabilities[is_unusable] = 1 / probabilities.shape[1]
        return probabilities

    def _finalize_verdicts(self, file: FileVerdicts) -> Verdicts:
        verdicts = reject_unknown_events(self.manifest, file.verdicts)
        verdicts.rejected[file.is_unusable] = True
        return verdicts


def _list_warnings(batch: InputBatch, is_unusable: NDArray[np.bool_]) -> tuple[str, ...]:
    if causes := describe_damage(batch.damage, is_unusable):
        return *batch.warnings, f"{batch.path}: rejected incomplete events, since {causes}"
    if len(batch.inputs):
        return batch.warnings
    packets = f" in {batch.extraction.tally.describe()}" if batch.extraction else ""
    return *batch.warnings, f"{batch.path}: nothing to classify{packets}"
