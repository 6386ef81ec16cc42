"""Runs a build's stages in order, from a spec or a .tflite file to a published directory.

    data > train > fine-tune > quantize > unknown > compile > ranges, split > score
         > calibrate, thresholds > shuffle > library

A firmware build is a cascade with one tier and one exit, so it has nothing to split or calibrate.
Only an int8 device tier is quantized to .tflite and compiled, and a .tflite file starts at
`compile`.
"""

from importlib.metadata import version
from pathlib import Path

import numpy as np
from attrs import evolve

from tcc.backends.estimate import estimate_costs, estimate_on_target
from tcc.backends.firmware.program import create_program
from tcc.backends.importers.tflite.flatbuffer import read_model_file
from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.analysis.budget import TargetEstimate
from tcc.compiler.analysis.cost import compute_graph_cost
from tcc.compiler.analysis.outline import compute_budget_usage, describe_layers
from tcc.compiler.cascade import cost_model
from tcc.compiler.cascade.findings import list_model_findings
from tcc.compiler.cascade.objectives import resolve_objectives
from tcc.compiler.cascade.record import TrainingMetadata
from tcc.dsl.spec import ResolvedSpec
from tcc.pipeline.builds import Build
from tcc.pipeline.importance import run_importance_stage
from tcc.pipeline.manifest import BuildManifest
from tcc.pipeline.stages import (
    WEIGHTS_FILE,
    LoweredModel,
    ModelStages,
    TrainedModel,
    prepare_stages,
    run_compile_stage,
)
from tcc.pipeline.tune import run_threshold_stage
from tcc.pipeline.writer import BuildWriter, generate_data_files, generate_tier_files
from tcc.runtime.artifact.manifest import CASCADE, FIRMWARE, TFLITE_FILE, UNKNOWN_FORMAT_VERSION
from tcc.runtime.artifact.publish import check_output_directory
from tcc.runtime.inference.profile import read_profile

MIN_LABELLED_EVENTS = 20


def build_spec(
    spec: ResolvedSpec, name: str, writer: BuildWriter, labelled_path: Path | None
) -> Build:
    """Build the model of `spec`. A cascade is fine-tuned on the events in `labelled_path`."""
    runner, profile_path = writer.runner, cost_model.get_device_placement(spec).profile
    profile = read_profile(profile_path) if profile_path and spec.is_cascade else None
    stages = prepare_stages(spec, writer.directory, runner)
    data = stages.data
    if spec.is_cascade:  # invalid objectives or an invalid profile fail before training
        offload_bytes = cost_model.count_offload_bytes(spec, stages.graph)
        goals = resolve_objectives(spec.thresholds, data.classes, spec.train.seed, offload_bytes)
        cost_model.apply_profile(estimate_costs(spec, stages.graph, None), profile)
    events = None
    if labelled_path:
        from tcc.compiler.data.scoring import read_examples

        examples = read_examples(data.features, data.classes, labelled_path)
        runner.add_warnings(*examples.collect_warnings())
        events = examples.concatenate_files(f"fine-tuning on {labelled_path}", MIN_LABELLED_EVENTS)

    checkpoint = stages.train_model()
    checkpoint = stages.fine_tune_model(checkpoint, events) if events else checkpoint
    network = stages.lower_model(checkpoint, name)
    manifest = _create_manifest(spec, name, data.classes, network, stages.estimate)
    files = generate_data_files(data.features, data.row_hashes)
    if detector := network.detector:
        manifest = evolve(manifest, unknown=detector.rule, unknown_summary=detector.summary)
        manifest = evolve(manifest, format_version=UNKNOWN_FORMAT_VERSION)
        files |= detector.files
    if not spec.is_cascade:
        summary = stages.score_model(checkpoint, network)
        findings = tuple(list_model_findings(summary)) if len(data.classes) > 1 else ()
        manifest = evolve(manifest, learned=summary, findings=findings)
        files |= generate_tier_files(manifest, network.tiers) | {WEIGHTS_FILE: checkpoint.weights}
        manifest = run_importance_stage(manifest, network.tiers, files, data, runner)
        return writer.write_build(manifest, files)

    calibrated = stages.calibrate_model(network)
    costs = cost_model.apply_profile(estimate_costs(spec, network.graph, network.firmware), profile)
    origin = _create_training_metadata(stages, checkpoint, network)
    manifest, tier_files = run_threshold_stage(manifest, calibrated, origin, costs, goals, runner)
    if network.firmware and network.firmware.target.is_microcontroller:
        from tcc.backends.firmware.deployment_check import check_deployment

        expected = calibrated.predictions.test
        check_deployment(manifest, network.firmware, tier_files, data.test.inputs, expected)
    manifest = run_importance_stage(manifest, calibrated.tiers, tier_files, data, runner)
    return writer.write_build(manifest, files | tier_files)


def build_tflite(path: Path, spec: ResolvedSpec, name: str, writer: BuildWriter) -> Build:
    """Build an int8 .tflite file. Only the targets, budget and build settings of `spec` apply."""
    if spec.unknown:
        writer.runner.add_warnings(f"`unknown` is ignored: {path} has no training data to fit it")
    settings = evolve(spec.build, target=spec.get_target().name)  # which may be `device.target`
    spec = evolve(spec, data=None, unknown=None, models={}, tiers={}, build=settings)
    check_output_directory(writer.directory)
    tflite = read_model_file(path)
    model = read_tflite(tflite)
    graph, estimate = model.graph, estimate_on_target(spec, model, spec.get_target())
    program = evolve(create_program(spec, name, estimate), files={TFLITE_FILE: tflite})
    no_inputs = np.empty((0, graph.input.size), np.int8)
    device = run_compile_stage(program, no_inputs, estimate, writer.runner)
    classes = tuple(map(str, range(graph.shapes[graph.output].size)))
    network = LoweredModel(graph, [device], device.record)
    manifest = _create_manifest(spec, name, classes, network, estimate)
    return writer.write_build(manifest, generate_tier_files(manifest, network.tiers))


def _create_manifest(
    spec: ResolvedSpec,
    name: str,
    classes: tuple[str, ...],
    network: LoweredModel,
    estimate: TargetEstimate,
) -> BuildManifest:
    """Return a manifest with no scores or files, whose thresholds accept every event."""
    cost, tiers = compute_graph_cost(network.graph), tuple(item.tier for item in network.tiers)
    if network.firmware and network.firmware.target.is_microcontroller:
        measured = network.firmware.measured
        estimate = evolve(estimate, footprint=measured.footprint, reserved=measured.reserved)
    return BuildManifest(
        kind=CASCADE if spec.is_cascade else FIRMWARE,
        tcc_version=version("tcspec"),
        name=name,
        build_id="",
        classes=classes,
        thresholds=((0,) * len(classes),) * sum(len(tier.exits) for tier in tiers),
        tiers=tiers,
        files={},
        params=cost.params,
        macs=cost.macs,
        network=describe_layers(network.graph),
        allowances=compute_budget_usage(estimate),
        overrides=spec.overrides,
        firmware=network.firmware,
    )


def _create_training_metadata(
    stages: ModelStages, checkpoint: TrainedModel, network: LoweredModel
) -> TrainingMetadata:
    data, partitions = stages.data, cost_model.partition_by_placement(stages.spec, network.graph)
    layers = {layer.node.name: layer for layer in compute_graph_cost(network.graph).layers}
    precisions = [cost_model.get_placement(stages.spec, item.tier).precision for item in partitions]
    return TrainingMetadata(
        features_origin=data.features.origin,
        input_bytes=data.features.input_length,
        precisions=("int8" if network.firmware else precisions[0], *precisions[1:]),
        params=tuple(sum(layers[node.name].params for node in item.nodes) for item in partitions),
        macs=tuple(sum(layers[node.name].macs for node in item.nodes) for item in partitions),
        agreement=network.agreement,
        training=checkpoint.training,
        fine_tuning=checkpoint.fine_tuning,
        audit=data.audit,
    )
