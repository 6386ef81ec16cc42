"""Finds every error in a spec that can be detected without training."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tcc.backends.estimate import estimate_on_spec_target
from tcc.compiler.analysis.budget import find_graph_overruns
from tcc.compiler.analysis.signature import (
    ModelSignature,
    apply_data_options,
    find_valid_candidate,
    get_built_model,
    list_used_models,
    read_signature,
)
from tcc.compiler.cascade.cost_model import get_device_placement
from tcc.compiler.data.label_overrides import override_spec_labels
from tcc.compiler.ir.graph import Graph
from tcc.dsl.diagnostic import Diagnostic, ErrorCollector
from tcc.dsl.load import read_spec
from tcc.dsl.spec import ResolvedSpec
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.features import Features


def check_spec(
    name: str | Path,
    data: Path | None = None,
    label: str | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    *,
    text: str | None = None,
    labels_path: Path | None = None,
) -> tuple[ResolvedSpec, ModelSignature]:
    """Return the resolved spec and its model signature, or raise `SpecError` with all errors.

    Checks that depend on the data are skipped if the data is not available.
    """
    errors = ErrorCollector()
    with errors.catch_error():
        spec = read_spec(name, errors, overrides, text=text)
        if spec.data or not spec.source_span:  # an invalid source is already reported
            spec = override_spec_labels(spec, data, labels_path) if labels_path else spec
            spec = apply_data_options(spec, data, label)
        signature = check_models(spec, lambda: read_signature(spec, seed), errors)
    errors.raise_if_errors()
    return spec, signature


def check_models(
    spec: ResolvedSpec, get_signature: Callable[[], ModelSignature], errors: ErrorCollector
) -> ModelSignature:
    """Add each data, shape or budget error to `errors`, and return the model signature."""
    try:
        signature = get_signature()
    except TccError as error:
        errors.add(str(error), spec.source_span, "correct the data, or the settings for it")
        signature = ModelSignature(None, None)
    built_model = get_built_model(spec)
    for model in list_used_models(spec):
        candidate = find_valid_candidate(spec, model, signature, errors)
        if candidate.graph and not candidate.decisions and model is built_model:
            with errors.catch_error():
                errors.diagnostics += _find_overruns(spec, candidate.graph, signature.features)
    return signature


def _find_overruns(spec: ResolvedSpec, graph: Graph, features: Features | None) -> list[Diagnostic]:
    """Return a diagnostic per exceeded limit, omitting per-target limits if no target is set."""
    target = get_device_placement(spec).target if spec.is_cascade else spec.build.target
    if target not in spec.targets:
        return find_graph_overruns(graph, spec.budget)
    try:
        return estimate_on_spec_target(spec, graph, features).find_overruns()
    except TccError as error:
        span = spec.get_model().name.span
        return [Diagnostic(str(error), span, "change the model or the target")]
