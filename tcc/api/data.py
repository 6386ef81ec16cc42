"""Audits and splits a data set in the same way as a build."""

from os import fspath
from pathlib import Path
from typing import Unpack

import numpy as np
import polars as pl
from attrs import field, frozen
from numpy.typing import NDArray

from tcc.api.spec import Overrides, Spec, SpecSource, load
from tcc.compiler.data.audit import Audit
from tcc.compiler.data.dataset import Examples
from tcc.compiler.data.load import encode_dataset, prepare_data
from tcc.compiler.data.sources import detect_source_type, override_source, resolve_cascade_repeats
from tcc.compiler.data.split import Subset
from tcc.compiler.metrics import select_scored_rows
from tcc.dsl.data_settings import Data
from tcc.dsl.files import SUFFIX, list_shipped_specs


@frozen(eq=False, repr=False)
class SplitRows:
    """The rows of one subset of a split, with their inputs, labels and source indices."""

    inputs: NDArray[np.uint8] | pl.DataFrame  # bytes or unscaled columns, as `classify` takes
    places: NDArray[np.intp]  # 0-based indices among all the rows that were read
    _examples: Examples

    @property
    def labels(self) -> NDArray[np.int32]:
        """The label of each row, as an index into `Split.classes`."""
        return self._examples.labels

    @property
    def scaled(self) -> NDArray[np.float32]:
        """The inputs as float32, scaled as the float network receives them."""
        values = self._examples.inputs.astype(np.float32)
        return values / np.float32(255) if self._examples.inputs.dtype == np.uint8 else values

    def __len__(self) -> int:
        return len(self.places)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows>"


@frozen(eq=False, kw_only=True)
class Split:
    classes: tuple[str, ...]
    train: SplitRows
    validation: SplitRows
    test: SplitRows  # the test rows that the build's scores include
    repeated: SplitRows  # the other test rows, which are identical to a training or validation row
    audit: Audit = field(repr=False)


def audit(source: SpecSource, **overrides: Unpack[Overrides]) -> Audit:
    """Return the classes, split, duplicates and leaks of a file, a directory or a spec's data."""
    return prepare_data(*_load_data_settings(source, overrides)).audit


def split(source: SpecSource, **overrides: Unpack[Overrides]) -> Split:
    """Return the rows that a build with the same arguments trains, validates and tests on."""
    settings, seed = _load_data_settings(source, overrides)
    prepared_data = prepare_data(settings, seed)
    data = encode_dataset(prepared_data, settings)

    def select_rows(
        subset: Subset, examples: Examples, mask: NDArray[np.bool_] | None = None
    ) -> SplitRows:
        indices = np.flatnonzero(prepared_data.subsets == subset)
        if mask is not None:
            indices, examples = indices[mask], examples.select_rows(mask)
        if data.features.data_format == "table":
            return SplitRows(prepared_data.rows[indices], indices, examples)
        return SplitRows(np.asarray(examples.inputs, np.uint8), indices, examples)

    is_scored = np.zeros(len(data.test), bool)
    is_scored[select_scored_rows(data.test_repeats)] = data.has_usable_test()
    return Split(
        classes=data.classes,
        train=select_rows(Subset.TRAIN, data.train),
        validation=select_rows(Subset.VALIDATION, data.validation),
        test=select_rows(Subset.TEST, data.test, is_scored),
        repeated=select_rows(Subset.TEST, data.test, ~is_scored),
        audit=data.audit,
    )


def _load_data_settings(source: SpecSource, overrides: Overrides) -> tuple[Data, int]:
    if not isinstance(source, Spec) and not _is_spec_name(fspath(source)):
        overrides["data"] = path = Path(overrides.get("data") or source)
        reader = detect_source_type(path).__name__.lower()
        source = load(text=f'data {{ source = {reader}("data") }}')
    spec = resolve_cascade_repeats(load(source, **overrides).settings)
    return override_source(spec.data), spec.train.seed


def _is_spec_name(name: str) -> bool:
    is_shipped = name in list_shipped_specs() and not Path(name).exists()
    return is_shipped or name.lower().endswith(SUFFIX)
