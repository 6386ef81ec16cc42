"""Apply --labels, which replaces the label rules of a spec or of a build."""

from pathlib import Path

from attrs import evolve

from tcc.compiler.data.rules.loading import convert_to_rules, load_rules_file
from tcc.compiler.data.sources import create_labelling, download_source, override_source
from tcc.dsl.data_settings import Data, Dataset, Flows, Rules, Table
from tcc.dsl.files import SUFFIX
from tcc.dsl.load import load_spec
from tcc.dsl.spec import ResolvedSpec
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.label_rules import CaptureRules
from tcc.runtime.inputs.representation import Labelling


def override_spec_labels(spec: ResolvedSpec, data_path: Path | None, path: Path) -> ResolvedSpec:
    """Return `spec` with the rules in `path`, keeping the other arguments of its `rules`."""
    settings = override_source(spec.data, data_path)
    if isinstance(settings.source, Dataset) and not settings.source.path:
        raise TccError(f"--labels {path} labels captures: pass them with --data")
    source = download_source(settings.source)
    source = Flows(source.path) if isinstance(source, Table) else source
    if path.suffix.lower() == SUFFIX:
        other_source = _load_data(path).source
        labels = {} if isinstance(other_source, Table | Dataset) else other_source.labels
    elif isinstance(source.labels, Rules | Path):
        labels = evolve(convert_to_rules(source.labels), source=path)
    else:
        defaults = (label for label, item in source.labels.items() if item == "*")
        labels = Rules(path, default=next(defaults, None))
    return evolve(spec, data=evolve(settings, source=evolve(source, labels=labels)))


def override_build_labels(features: Features, path: Path | None, column: str | None) -> Features:
    """Return `features` with the rules in any `path`, whose label column `column` may name."""
    if path is None:
        return features
    return evolve(features, labelling=override_labelling(features.labelling, path, column))


def override_labelling(labelling: Labelling, path: Path, column: str | None) -> Labelling:
    if path.suffix.lower() == SUFFIX:
        spec_labelling = create_labelling(_load_data(path))
        return evolve(labelling, files=spec_labelling.files, rules=spec_labelling.rules)
    options = labelling.rules or CaptureRules()
    rules = load_rules_file(path, evolve(options, column=column or options.column))
    return evolve(labelling, files={}, rules=rules)


def _load_data(spec_path: Path) -> Data:
    if not (settings := load_spec(str(spec_path)).data):
        raise TccError(f"--labels {spec_path} has no data section")
    return settings
