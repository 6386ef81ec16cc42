"""Loads a spec with a caller's overrides, and checks or analyzes it without training."""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from attrs import evolve, field, frozen

from tcc.api.arguments import AnyPath, check_range, convert_label, convert_path
from tcc.compiler.analysis.signature import apply_data_options, override_signature, read_signature
from tcc.compiler.data.label_overrides import override_spec_labels
from tcc.dsl.layers import MAX_DIMENSION_SIZE
from tcc.dsl.load import load_spec
from tcc.dsl.printer import format_name
from tcc.dsl.spec import ResolvedSpec
from tcc.runtime.errors import TccError

if TYPE_CHECKING:
    from tcc.pipeline.analyze import Analysis

Settings = Mapping[str, object] | Sequence[str]  # {"train.epochs": 5}, or ["train.epochs=5"]

MAX_SEED = 2**32 - 1


class Overrides(TypedDict, total=False):
    """The keyword arguments that override a spec's settings. `load` documents each one."""

    data: AnyPath | None
    label: str | int | None
    labels: AnyPath | None
    seed: int | None
    target: str | None
    model: str | None
    set: Settings | None


@frozen(eq=False)
class Spec:
    """Holds a loaded spec. `settings` has its typed sections, as in `settings.train.seed`."""

    path: Path
    models: tuple[str, ...]
    settings: ResolvedSpec = field(repr=False)
    text: str | None = field(repr=False)  # if it came from no file
    overrides: Overrides = field(repr=False)


@frozen
class Checked:
    """The result of `check`. `unchecked` is the reason why the data was not read, or None."""

    models: tuple[str, ...]
    unchecked: str | None


SpecSource = AnyPath | Spec


def load(
    spec: SpecSource = "spec", *, text: str | None = None, **overrides: Unpack[Overrides]
) -> Spec:
    """Read a spec, or raise `SpecError` with every error in it.

    Parameters
    ----------
    spec
        A .tcspec file, the name of a shipped spec, or a loaded spec to read again with changes.
    text
        The spec itself. `spec` then only names it, and is the base of relative paths.
    data
        Read the data from here instead of the spec's source.
    label
        A table's label column: a name, or a number counted from 1.
    labels
        Label the captures by this CSV of rules, Zeek or NFStream table, or other spec's `labels`.
    seed, target, model
        Use these instead of the spec's.
    set
        Any other settings, as in `{"train.epochs": 5, "budget.ram": "32 KiB"}`.
    """
    if isinstance(spec, Spec) and not overrides and text is None:
        return spec
    path, text, overrides = _merge_overrides(spec, text, overrides)
    settings = load_spec(path, _format_settings(overrides), text=text)
    if labels := overrides.get("labels"):
        settings = override_spec_labels(settings, _get_data_options(overrides)[0], Path(labels))
    settings = apply_data_options(settings, *_get_data_options(overrides))
    if (seed := overrides.get("seed")) is not None:
        settings = evolve(settings, train=evolve(settings.train, seed=int(seed)))
    if target := overrides.get("target"):
        settings = evolve(settings, build=evolve(settings.build, target=target))
    if model := overrides.get("model"):
        build, search = evolve(settings.build, model=model), evolve(settings.search, model=model)
        settings = evolve(settings, build=build, search=search)
    return Spec(settings.path, tuple(settings.models), settings, text, overrides)


def check(
    spec: SpecSource = "spec", *, text: str | None = None, **overrides: Unpack[Overrides]
) -> Checked:
    """Raise `SpecError` for errors in the spec, shapes, budget or data, or return `Checked`."""
    from tcc.pipeline.check import check_spec  # loading a spec needs no backend

    path, text, overrides = _merge_overrides(spec, text, overrides)
    names = (name for name in ("target", "model") if overrides.get(name))
    selections = (f"build.{name}={overrides.get(name)}" for name in names)
    settings = *_format_settings(overrides), *selections
    options = *_get_data_options(overrides), overrides.get("seed"), settings
    labels_path = convert_path(overrides.get("labels"))
    resolved, signature = check_spec(path, *options, text=text, labels_path=labels_path)
    return Checked(tuple(resolved.models), signature.unknown_reason if resolved.models else None)


def analyze(
    spec: SpecSource,
    *,
    classes: int | None = None,
    length: int | None = None,
    using: SpecSource | None = None,
    **overrides: Unpack[Overrides],
) -> "Analysis":
    """Estimate the cost of a spec's model or an int8 .tflite, on `target` or on every target.

    `classes` and `length` override the data's class count and input length. For a .tflite file,
    `using` is a spec with the budget or the boards. The other keywords are those of `load`.
    """
    from tcc.pipeline.analyze import analyze_spec, analyze_tflite

    target = overrides.pop("target", None)  # as `build.target`, it would override `edge-cloud`
    tflite_path, settings = load_model(spec, using, overrides)
    for name, value in {"classes": classes, "length": length}.items():
        check_range(name, value, 1, MAX_DIMENSION_SIZE)
    if tflite_path:
        _reject_tflite_options({"classes": classes, "length": length})
        return analyze_tflite(tflite_path, settings, target)
    signature = override_signature(settings, read_signature(settings), length, classes)
    return analyze_spec(settings, signature, target)


def load_model(
    source: SpecSource, using: SpecSource | None, overrides: Overrides
) -> tuple[Path | None, ResolvedSpec]:
    """Return (.tflite path, spec of `using`) if `source` is a .tflite, else (None, its spec)."""
    if isinstance(source, Spec) or not fspath(source).lower().endswith(".tflite"):
        if using is not None:
            raise TccError(f"--using does not apply to a spec, only to a .tflite file: got {using}")
        return None, load(source, **overrides).settings
    training_options = "data", "label", "labels", "seed", "model"
    _reject_tflite_options({name: overrides.get(name) for name in training_options})
    return Path(source), load(using or "targets", **overrides).settings


def _reject_tflite_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if value is not None:
            raise TccError(f"--{name} does not apply to a .tflite file, which is already trained")


def _merge_overrides(
    spec: SpecSource, text: str | None, overrides: Overrides
) -> tuple[str, str | None, Overrides]:
    """Return the name, text and overrides to load. `overrides` update those of a loaded `spec`."""
    if unknown_keywords := overrides.keys() - Overrides.__annotations__.keys():
        valid_names = ", ".join(Overrides.__annotations__)
        raise TypeError(f"unknown keyword {min(unknown_keywords)!r}: overrides are {valid_names}")
    check_range("seed", overrides.get("seed"), 0, MAX_SEED)
    if not isinstance(spec, Spec):
        if "\n" in fspath(spec) and "{" in fspath(spec):
            raise TccError(
                "`spec` must be a name or path, not source code: use `tcc.load(text=...)`"
            )
        return fspath(spec), text, overrides
    merged_overrides: Overrides = {**spec.overrides, **overrides}
    merged_overrides["set"] = _format_settings(spec.overrides) + _format_settings(overrides)
    return str(spec.path), spec.text if text is None else text, merged_overrides


def _get_data_options(overrides: Overrides) -> tuple[Path | None, str | None]:
    data = overrides.get("data")
    return None if data is None else Path(data), convert_label(overrides.get("label"))


def _format_settings(overrides: Overrides) -> tuple[str, ...]:
    """Return `overrides["set"]` as the `KEY=VALUE` strings that `--set` takes."""
    settings = overrides.get("set") or ()
    if isinstance(settings, Mapping):
        return tuple(f"{key}={_format_value(value)}" for key, value in settings.items())
    return (settings,) if isinstance(settings, str) else tuple(settings)


def _format_value(value: object, *, is_nested: bool = False) -> str:
    """Format `value` in spec syntax. A string is quoted, where needed, only if `is_nested`."""
    format_item = partial(_format_value, is_nested=True)
    match value:
        case None | bool():
            return str(value).lower()
        case PathLike() | str() if is_nested:
            return format_name(str(value))
        case list() | tuple():
            return f"[{', '.join(map(format_item, value))}]"
        case Mapping():
            entries = (" = ".join(map(format_item, pair)) for pair in value.items())
            return f"{{ {', '.join(entries)} }}"
    return str(value)
