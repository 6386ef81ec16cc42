"""Selects a cascade's thresholds, for a new build or for `tcc tune`. Nothing here trains."""

from importlib.metadata import version
from math import prod
from pathlib import Path

from attrs import evolve, frozen

from tcc.compiler.analysis.cost import HOSTED_PREPROCESSING_CYCLES, compute_latency_seconds
from tcc.compiler.cascade import metrics
from tcc.compiler.cascade.calibration import Calibration
from tcc.compiler.cascade.cost_model import CascadeCosts, apply_profile, compute_exit_costs
from tcc.compiler.cascade.findings import list_cascade_findings
from tcc.compiler.cascade.objectives import SelectionCriterion, ThresholdObjectives
from tcc.compiler.cascade.record import CascadeRecord, TrainingMetadata, compute_outcome
from tcc.compiler.cascade.tiers import (
    PREDICTIONS_FILE,
    CalibratedTiers,
    ExitPredictions,
    HeldOutRows,
    LoweredTier,
    calibrate_tiers,
)
from tcc.compiler.cascade.tracking import derive_tracking_rule, list_tracking_findings
from tcc.compiler.data.duplicates import SeenData, hash_rows, load_seen_data
from tcc.compiler.data.label_overrides import override_build_labels
from tcc.compiler.importance.record import list_importance_findings
from tcc.pipeline.builds import Build
from tcc.pipeline.manifest import BuildManifest
from tcc.pipeline.runner import StageRunner
from tcc.pipeline.writer import BuildWriter, generate_data_files, generate_tier_files
from tcc.runtime.artifact.manifest import Files, get_format_version
from tcc.runtime.artifact.publish import check_inputs_not_replaced
from tcc.runtime.errors import TccError
from tcc.runtime.inference.profile import read_profile
from tcc.runtime.inference.unknown import DETECTOR_FILE

MIN_CALIBRATION_ROWS = 200
TEST_FRACTION = 0.4
MIN_DISTINCT_ROWS = 20  # data with fewer, such as a door sensor's, cannot provide unseen rows


@frozen
class TuneOptions:
    point: int | None  # an index into the Pareto front
    pick: SelectionCriterion | None  # the rule that selects a point of the front
    limits: dict[str, float]
    profile_path: Path | None
    data_path: Path | None
    label: str | None
    labels_path: Path | None = None
    track: bool | None = None  # None keeps the build's setting

    @property
    def needs_new_front(self) -> bool:
        return bool(self.limits or self.profile_path or self.data_path)


def run_threshold_stage(
    manifest: BuildManifest,
    calibrated: CalibratedTiers,
    origin: TrainingMetadata,
    costs: CascadeCosts,
    objectives: ThresholdObjectives,
    runner: StageRunner,
    front: tuple[metrics.OperatingPoint, ...] = (),
    point: int | None = None,
) -> tuple[BuildManifest, Files]:
    """Select the thresholds, and return the updated manifest and the files that depend on them.

    If `front` is empty, the Pareto front is computed. If `point` is None, `objectives` select it.
    """
    predictions, class_count = calibrated.predictions, len(manifest.classes)
    validation, test, is_repeat = predictions.validation, predictions.test, predictions.test_repeats
    if not front:
        from tcc.compiler.cascade.thresholds import search_thresholds  # it imports pymoo

        exit_costs = compute_exit_costs(costs)
        with runner.track_stage("thresholds"):
            front = search_thresholds(validation, class_count, exit_costs, objectives)
    point = metrics.select_point(front, objectives) if point is None else point
    thresholds = metrics.finalize_thresholds(front[point], validation)
    outcome, breakdown = compute_outcome(test, thresholds, costs, objectives.benign, is_repeat)
    cascade = CascadeRecord(
        outcome=outcome,
        point=point,
        goals=objectives,
        costs=costs,
        calibrated=calibrated.summary,
        origin=origin,
        front=front,
        repeats=breakdown,
    )
    last_exit_count = len(manifest.tiers[-1].exits)
    minimums = metrics.find_offload_minimums(thresholds, validation, last_exit_count, objectives)
    rows = tuple(map(tuple, thresholds.tolist()))
    manifest = evolve(manifest, thresholds=rows, offload_minimum_thresholds=minimums)
    findings = tuple(list_cascade_findings(manifest, cascade, test)) if class_count > 1 else ()
    is_microcontroller = (
        manifest.firmware is not None and manifest.firmware.target.is_microcontroller
    )
    manifest = evolve(
        manifest, tracking=derive_tracking_rule(manifest, cascade, is_microcontroller)
    )
    manifest = evolve(
        manifest, format_version=get_format_version(manifest.unknown, manifest.tracking)
    )
    findings += tuple(list_tracking_findings(manifest, cascade, is_microcontroller))
    findings += tuple(list_importance_findings(manifest.importance))
    files = generate_tier_files(manifest, calibrated.tiers)
    files[PREDICTIONS_FILE] = predictions.to_safetensors()
    return evolve(manifest, cascade=cascade, findings=findings), files


def tune_build(build: Build, options: TuneOptions, writer: BuildWriter) -> Build:
    from tcc.backends.onnx.tier import OnnxGraphTier

    _check_options(options, len(build.cascade.front))
    runner = writer.runner
    profile = read_profile(options.profile_path) if options.profile_path else None
    check_inputs_not_replaced(writer.directory, [options.profile_path, options.data_path])
    build = _include_preprocessing(build)
    manifest, device = build.cascade, build.load_device_firmware()
    tiers: list[LoweredTier] = [device] if device else []
    for tier in manifest.tiers[len(tiers) :]:
        tiers.append(OnnxGraphTier(tier, build.read_file(tier.model)))
    predictions = ExitPredictions.from_safetensors(build.read_file(PREDICTIONS_FILE))
    calibrated = CalibratedTiers(tiers, manifest.calibrated, predictions)
    seen_data = load_seen_data(build.folder, manifest.files, manifest.origin.audit)
    costs, goals = apply_profile(manifest.costs, profile), manifest.goals
    goals = evolve(goals, pick=options.pick or goals.pick, limits=goals.limits | options.limits)
    goals = goals if options.track is None else evolve(goals, track=options.track)
    if options.data_path:
        rows = _read_held_out_rows(build, seen_data, options.data_path, options, runner)
        with runner.track_stage("calibrate"):
            tiers = [item.calibrate_exits([Calibration()] * len(item.tier.exits)) for item in tiers]
            settings = manifest.calibrated.settings
            calibrated = calibrate_tiers(
                tiers,
                rows,
                build.classes,
                settings,
                baselines={},
                benign=build.cascade.goals.benign,
            )
    front = () if options.needs_new_front else manifest.front
    keeps_point = front and options.point is None and not options.pick
    point = manifest.point if keeps_point else options.point
    tuned_manifest, files = run_threshold_stage(
        manifest, calibrated, manifest.origin, costs, goals, runner, front, point
    )
    files |= generate_data_files(build.features, seen_data.row_hashes)
    files |= {DETECTOR_FILE: build.read_file(DETECTOR_FILE)} if manifest.unknown else {}
    return writer.write_build(evolve(tuned_manifest, tcc_version=version("tcspec")), files, build)


def _check_options(options: TuneOptions, point_count: int) -> None:
    if options.label and not options.data_path:
        raise TccError(f"--label {options.label} requires --data, whose label column it names")
    if options.labels_path and not options.data_path:
        raise TccError(f"--labels {options.labels_path} requires --data, whose captures it labels")
    values = {"pick": options.pick, "profile": options.profile_path, "data": options.data_path}
    names = [*filter(values.get, values), *options.limits]
    if options.point is not None and names:
        raise TccError(f"--point cannot be combined with --{names[0].replace('_', '-')}")
    if options.point is not None and not 0 <= options.point < point_count:
        raise TccError(f"--point must be in [0, {point_count - 1}], got {options.point}")


def _read_held_out_rows(
    build: Build, seen_data: SeenData, path: Path, options: TuneOptions, runner: StageRunner
) -> HeldOutRows:
    from tcc.compiler.data.scoring import read_examples  # these import Polars
    from tcc.compiler.data.split import split_examples

    label = options.label
    features = override_build_labels(build.features, options.labels_path, label)
    labelled_files = read_examples(features, build.classes, path, label, seen_data, raw=True)
    runner.add_warnings(*labelled_files.collect_warnings())
    examples = labelled_files.concatenate_files(f"calibration on {path}", MIN_CALIBRATION_ROWS)
    if examples.labels.min() == examples.labels.max():
        name = build.classes[int(examples.labels[0])]
        raise TccError(f"{path} contains only 1 class, `{name}`: calibration requires at least 2")
    validation, test = split_examples(examples, TEST_FRACTION)
    is_repeat = seen_data.find_repeats(hash_rows(test.inputs))
    if is_repeat.all() and len(seen_data.row_hashes) >= MIN_DISTINCT_ROWS:
        raise TccError(
            f"all {len(is_repeat):,} rows held out of {path} are identical to training rows, so "
            "they cannot measure generalization: pass --data that the build was not trained on"
        )
    return HeldOutRows(validation, test, is_repeat, path.absolute().name)


def _include_preprocessing(build: Build) -> Build:
    """Return `build` with table preprocessing added to its costs, which version 0.1.0 omitted."""
    manifest = build.cascade
    costs, firmware = manifest.costs, manifest.firmware
    device_cost, *remote_costs = costs.legs
    if costs.includes_preprocessing or not build.features.columns:
        return build
    if device := build.load_device_firmware():
        firmware, old_usage = device.record, device.record.measured
        _, measured = device.link_cascade(manifest.get_threshold_array()[: len(device.tier.exits)])
        added_cycles, model_cycles = measured.front_end.cycles, old_usage.cycles
        added_seconds = compute_latency_seconds(added_cycles, firmware.target)
        measured = evolve(
            measured,
            mean_cycles=old_usage.mean_cycles and old_usage.mean_cycles + added_cycles,
            verified_inputs=old_usage.verified_inputs,
            arenas=old_usage.arenas,
        )
        seconds = firmware.seconds[0] + added_seconds, *firmware.seconds[1:]
        firmware = evolve(firmware, measured=measured, seconds=seconds)
    else:
        # The manifest has no clock rate, but its estimated times are proportional to these cycles.
        layers = (layer for layer in manifest.network if layer.tier == "device" and layer.inputs)
        model_cycles = sum(max(layer.macs, prod(layer.shape)) for layer in layers)
        model_cycles = model_cycles or manifest.origin.macs[0] or 1  # early builds list no layers
        added_cycles = HOSTED_PREPROCESSING_CYCLES * build.features.input_length
        added_seconds = sum(device_cost.seconds) * added_cycles / model_cycles
    if device_cost.basis.endswith("measured"):  # a profile already includes the preprocessing
        added_seconds = 0.0

    seconds = device_cost.seconds[0] + added_seconds, *device_cost.seconds[1:]
    costs = evolve(
        costs,
        legs=(evolve(device_cost, seconds=seconds, seconds_on_device=seconds), *remote_costs),
        seconds_without_exits=costs.seconds_without_exits + added_seconds,
        includes_preprocessing=True,
    )
    added_joules = costs.power_watts * added_seconds
    front = tuple(
        evolve(point, latency=point.latency + added_seconds, energy=point.energy + added_joules)
        for point in manifest.front
    )
    scales = dict.fromkeys(("latency", "energy"), 1 + added_cycles / model_cycles)
    allowances = tuple(
        evolve(usage, amount=usage.amount * scales.get(usage.name, 1))
        for usage in manifest.allowances
    )
    assert manifest.cascade
    cascade = evolve(manifest.cascade, costs=costs, front=front)
    new_manifest = evolve(build.manifest, firmware=firmware, cascade=cascade, allowances=allowances)
    return Build(build.folder, new_manifest)
