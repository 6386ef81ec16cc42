"""Writes a firmware or cascade build: its tiers' files, libraries, report and manifest."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from attrs import evolve, frozen

from tcc.compiler.cascade.cost_model import get_device_placement
from tcc.compiler.cascade.tiers import LoweredTier
from tcc.compiler.data.duplicates import ROW_HASHES_FILE, Hashes, dump_row_hashes
from tcc.dsl.spec import ResolvedSpec
from tcc.pipeline.builds import Build
from tcc.pipeline.libraries import run_library_stage
from tcc.pipeline.manifest import BuildManifest, dump_json, parse_json
from tcc.pipeline.runner import StageRunner
from tcc.runtime.artifact.manifest import FEATURES_FILE, MANIFEST_FILE, REPORT_FILE, Files, Manifest
from tcc.runtime.artifact.publish import compute_checksums, compute_manifest_checksum, publish_files
from tcc.runtime.hashing import compute_digest
from tcc.runtime.inference.unknown import DETECTOR_FILE
from tcc.runtime.inputs.features import Features, serialize_features


@frozen
class BuildWriter:
    directory: Path
    runner: StageRunner
    render_report: Callable[[BuildManifest], str]

    def write_build(
        self, manifest: BuildManifest, files: Files, tuned_from: Build | None = None
    ) -> Build:
        """Publish `files`, any libraries, the report and the manifest atomically."""
        models = [files[tier.model] for tier in manifest.tiers]
        models += [files[DETECTOR_FILE]] if manifest.unknown else []
        manifest = evolve(manifest, build_id=compute_digest(manifest.classes, *models)[:16])
        manifest = parse_json(dump_json(manifest), BuildManifest)  # as `load_build` will read it
        manifest, files = run_library_stage(manifest, files, self.runner)
        files = files | {REPORT_FILE: self.render_report(manifest).encode()}
        manifest = evolve(manifest, files=compute_checksums(files))
        checksum = compute_manifest_checksum(json.loads(dump_json(manifest)))
        untuned_checksum = tuned_from.manifest.untuned_checksum if tuned_from else checksum
        manifest = evolve(manifest, checksum=checksum, untuned_checksum=untuned_checksum)
        files[MANIFEST_FILE] = dump_json(manifest)
        directory, runner = self.directory, self.runner
        is_in_place = tuned_from is not None and tuned_from.folder.resolve() == directory.resolve()
        warnings = publish_files(files, directory, runner.add_note, tuned_in_place=is_in_place)
        runner.add_warnings(*warnings)
        return Build(directory, manifest, warnings=tuple(runner.warnings))


def generate_tier_files(manifest: Manifest, tiers: Sequence[LoweredTier]) -> Files:
    files, thresholds = Files(), manifest.get_threshold_array()
    for item in tiers:
        files |= item.generate_files(thresholds[manifest.get_exit_indices(item.tier)])
    return files


def generate_data_files(features: Features, row_hashes: Hashes) -> Files:
    features_json = serialize_features(features).encode()
    return {FEATURES_FILE: features_json, ROW_HASHES_FILE: dump_row_hashes(row_hashes)}


def list_input_paths(spec: ResolvedSpec) -> list[Path]:
    """Return the spec's files, and the data files and the profile that it names.

    Directories are omitted: tcc never reads its outputs as data, so a data directory may hold them.
    """
    data_paths = [spec.data.source.path, spec.data.test] if spec.data else []
    paths = spec.path, *map(Path, spec.use_spans), get_device_placement(spec).profile, *data_paths
    return [path for path in paths if isinstance(path, Path) and path.is_file()]
