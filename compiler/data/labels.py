"""Label every row by rules, or from its directory, its file's name, an array or a column."""

import re
from collections.abc import Iterator, Sequence

import polars as pl
from attrs import evolve, frozen

from tcc.compiler.data.classes import MAX_CLASSES, format_names
from tcc.compiler.data.file_names import are_class_names, get_class_name
from tcc.compiler.data.leakage.column_names import (
    has_label_word,
    is_label_name,
    is_traffic_property,
    split_words,
)
from tcc.compiler.data.leakage.identifiers import find_text_identifier
from tcc.compiler.data.leakage.label_proxies import (
    are_class_values,
    compute_codes,
    find_label_proxy,
)
from tcc.compiler.data.leakage.value_patterns import sample_indices
from tcc.compiler.data.rules.labelling import LabelMatches, match_events
from tcc.compiler.data.rules.summary import check_labelled, describe_report, summarize_matches
from tcc.dsl.diagnostic import suggest_name
from tcc.runtime.errors import TccError
from tcc.runtime.inputs.batch import get_extractor
from tcc.runtime.inputs.encoding import create_capture_shard, read_shards
from tcc.runtime.inputs.features import Features
from tcc.runtime.inputs.format_detection import DataFiles
from tcc.runtime.inputs.representation import Labelling
from tcc.runtime.inputs.shards import Shard
from tcc.runtime.tables.cells import cast_to_text, is_missing, is_numeric, normalize_text
from tcc.runtime.tables.names import normalize_name
from tcc.runtime.traffic.discovery import label_captures
from tcc.runtime.traffic.read import read_captures, read_labelled_captures

_LABEL_PREFIX = (
    "attack|class|traffic|binary|multi(class)?|true|(ground)?truth|gt|target|app(lication)?"
    "|category|type|malware|anomaly|threat|final|detailed"
)
# In order of precedence. `flow_label` and `mpls_label` are header fields, and match none.
_LABEL_NAMES = (
    "labels?",
    "class(es)?",
    r"class\d",
    "target|y",
    f"({_LABEL_PREFIX})labels?",
    "(is)?(attack|malicious)",
    "attack(type|cat)",
    "category",
    "app",
)
_BENIGN_VALUE = r"(?i)^(normal|benign)\.?$"
_PLACEHOLDER_LABELS = ("No Label", "NeedManualLabel")  # what CICFlowMeter writes in every row
_SAMPLE_ROWS = 2000
_MAX_LISTED_CANDIDATES = 10


@frozen(eq=False)
class LabelledShard:
    shard: Shard  # without its label column
    labels: pl.Series  # text, or null for a row without one
    column: str | None = None
    header: tuple[str, ...] = ()  # a table's columns, the label included
    is_labelled_by_file_name: bool = False
    is_assumed: bool = False  # it has no labels, so it has the labelling's `assumed_label`
    matches: LabelMatches | None = None  # of all the captures read with it, if it is the first

    def describe_labelling(self) -> list[str]:
        """Return the warnings about how new data was labelled."""
        if self.is_assumed and len(self.labels):
            return [f"data without labels counts as `{self.labels[0]}`, as in training"]
        return list(describe_report(summarize_matches([self.matches]))) if self.matches else []


def read_labelled_shards(
    features: Features, files: DataFiles, labelling: Labelling, *, use_file_names: bool = False
) -> Iterator[LabelledShard]:
    """Read and label `files`. `use_file_names` is set if training took labels from file names."""
    if files.format == "captures":
        yield from _read_labelled_captures(features, files, labelling)
        return
    has_class_names = are_class_names(files.paths)
    for shard in read_shards(features, files):
        if shard.labels is not None:
            yield LabelledShard(shard, normalize_text(pl.Series(shard.labels).cast(pl.String)))
            continue
        directory = _get_class_directory(shard, files, labelling)
        may_lack_labels = not (directory or has_class_names or use_file_names)
        try:
            if not isinstance(frame := shard.rows, pl.DataFrame):
                if not (label := directory or labelling.assumed_label):
                    raise TccError("no labels found: add an idx labels file or a `labels` array")
                yield evolve(_assign_label(shard, label), is_assumed=not directory)
            elif labelling.column is not None:
                yield _extract_labels(shard, frame, find_column(frame.columns, labelling.column))
            elif labelling.assumed_label and may_lack_labels and _lacks_labels(frame):
                labels = _assign_label(shard, labelling.assumed_label).labels
                yield LabelledShard(shard, labels, None, tuple(frame.columns), is_assumed=True)
            elif column := _detect_label(frame, bool(directory), has_class_names, use_file_names):
                yield _extract_labels(shard, frame, column)
            else:
                labels = _assign_label(shard, directory or get_class_name(shard.path)).labels
                yield LabelledShard(shard, labels, None, tuple(frame.columns), directory is None)
        except TccError as error:
            raise TccError(f"{shard.path}: {error}") from None


def _read_labelled_captures(
    features: Features, files: DataFiles, labelling: Labelling
) -> Iterator[LabelledShard]:
    options, rules = get_extractor(features), labelling.rules
    if rules and rules.has_source:
        extractions = dict(zip(files.paths, read_captures(files.paths, options), strict=True))
        matches = match_events(extractions, files.root, rules, options)
        check_labelled(matches, files.root)
        labels, start = matches.compute_labels(), 0
        for index, (path, extraction) in enumerate(extractions.items()):
            shard = create_capture_shard(features, path, extraction)
            file_labels = labels[start : (start := start + len(extraction.events))]
            yield LabelledShard(shard, file_labels, matches=None if index else matches)
        return
    is_unlabelled = files.is_flat and not labelling.files
    if rules and is_unlabelled:
        raise TccError(
            f"this build's labels came from a connection table: pass the one for {files.root} "
            "with --labels, or put the captures in a directory for each class. To fine-tune, "
            "label them first with `tcc extract --labels`"
        )
    assumed_label = labelling.assumed_label if is_unlabelled else None
    patterns = {assumed_label: ("*",)} if assumed_label else labelling.files
    label_by_path = label_captures(files.root, patterns or None)
    for path, extraction in read_labelled_captures(label_by_path, options).items():
        shard = create_capture_shard(features, path, extraction)
        yield evolve(_assign_label(shard, label_by_path[path]), is_assumed=bool(assumed_label))


def find_column(header: Sequence[str], reference: str, setting: str = "label") -> str:
    """Return the name in `header` that matches `reference`, a name or a 1-based column number."""
    names = {normalize_name(name): name for name in header}
    if normalize_name(reference) in names:
        return names[normalize_name(reference)]
    if re.fullmatch("[0-9]{1,9}", reference):
        if 1 <= int(reference) <= len(header):
            return header[int(reference) - 1]
        subject = f"the column number in `{setting}`"
        raise TccError(f"{subject} must be from 1 to {len(header)}, got {reference}")
    hint = suggest_name(reference, header, f"the columns are {format_names(header, 100)}")
    raise TccError(f"there is no column {reference!r}, which `{setting}` specifies; {hint}")


def _assign_label(shard: Shard, label: str) -> LabelledShard:
    return LabelledShard(shard, pl.repeat(label, len(shard.rows), dtype=pl.String, eager=True))


def _get_class_directory(shard: Shard, files: DataFiles, labelling: Labelling) -> str | None:
    """Return the shard's top-level directory, or else the label whose file pattern is "*"."""
    directories = shard.path.relative_to(files.root).parts[:-1]
    wildcard_labels = (label for label, patterns in labelling.files.items() if patterns == ("*",))
    return directories[0] if directories else next(wildcard_labels, None)


def _extract_labels(shard: Shard, frame: pl.DataFrame, name: str) -> LabelledShard:
    if _is_nested(frame[name]):
        raise TccError(f"column {name!r} cannot be the label: it holds lists or bytes")
    if (value_count := frame[name].n_unique()) > MAX_CLASSES:
        reason = f"it has {value_count:,} distinct values, and the limit is {MAX_CLASSES:,} classes"
        raise TccError(f"column {name!r} cannot be the label: {reason}")
    rows = pl.DataFrame([cells for cells in frame if cells.name != name])
    labels = cast_to_text(frame[name])
    return LabelledShard(evolve(shard, rows=rows), labels, name, tuple(frame.columns))


def _detect_label(
    frame: pl.DataFrame, has_class_directory: bool, has_class_names: bool, use_file_names: bool
) -> str | None:
    """Return the label column, or None if the file's directory or name is the label."""
    if (name := _find_named_label(frame)) or has_class_directory:
        return name
    if (name := _find_benign_label(frame)) or use_file_names:
        return name
    name = _find_trailing_label(frame)
    if _has_label_candidate(frame) if has_class_names else name is None:
        raise _create_label_error(frame)
    return name


def _find_named_label(frame: pl.DataFrame) -> str | None:
    """Return the column with a conventional label name. Raise if there are several candidates."""
    for pattern in _LABEL_NAMES:
        matches = (cells for cells in frame if re.fullmatch(pattern, normalize_name(cells.name)))
        if columns := list(filter(_can_hold_labels, matches)):
            is_ambiguous = pattern != _LABEL_NAMES[0] and _has_unrelated_label(frame, columns[0])
            if is_ambiguous or len(columns) > 1:
                raise _create_label_error(frame)
            return columns[0].name
    return None


def _find_benign_label(frame: pl.DataFrame) -> str | None:
    """Return the only column with a `normal` or `benign` cell, if no other has a label name."""
    names = [column.name for column in frame if _has_benign_value(column)]
    is_only_candidate = len(names) == 1 and set(_list_label_like_names(frame)) <= set(names)
    return names[0] if is_only_candidate else None


def _find_trailing_label(frame: pl.DataFrame) -> str | None:
    """Return the last column if it is the only text column and every cell is a class name."""
    *other_columns, column = frame.get_columns()
    if is_numeric(column) or not all(map(is_numeric, other_columns)) or is_missing(column).any():
        return None
    is_only_candidate = set(_list_label_like_names(frame)) <= {column.name}
    return column.name if is_only_candidate and _has_class_values(column) else None


def _has_label_candidate(frame: pl.DataFrame) -> bool:
    """Return whether any column may hold labels that differ between the rows of this table."""
    names = _list_label_like_names(frame)
    columns = [column for column in frame if column.name in names or _has_benign_value(column)]
    if not is_numeric(last_column := frame[:, -1]) and _has_class_values(last_column):
        columns.append(last_column)
    return any(column.n_unique() > 1 for column in columns)


def _lacks_labels(frame: pl.DataFrame) -> bool:
    return not _has_label_candidate(frame) and not _find_named_label(frame)


def _is_nested(column: pl.Series) -> bool:
    return column.dtype.is_nested() or column.dtype == pl.Binary


def _create_label_error(frame: pl.DataFrame) -> TccError:
    """Return the error that asks for --label and lists the most likely columns first."""
    candidates = [
        (number, column)
        for number, column in enumerate(frame, 1)
        if (not is_numeric(column) or is_label_name(column.name) or number == frame.width)
        and _can_hold_labels(column)
        and column.n_unique() <= MAX_CLASSES
    ]
    candidates.reverse()  # among equals, a later column is more likely
    candidates.sort(key=lambda pair: (not is_label_name(pair[1].name), is_numeric(pair[1])))
    lines = (
        f"\n  --label {number:<4} {column.name}: "
        + ", ".join(cast_to_text(column).drop_nulls().unique(maintain_order=True).head(4))[:60]
        for number, column in candidates[:_MAX_LISTED_CANDIDATES]
    )
    return TccError(
        "the label column is ambiguous: name it with --label, or put the tables of each class "
        f"in a directory named for the class{''.join(lines)}"
    )


def _has_unrelated_label(frame: pl.DataFrame, column: pl.Series) -> bool:
    """Return whether another label candidate is independent of `column`, such as DNS's `class`."""
    if column.dtype != pl.String or _has_benign_value(column):
        return False
    labels = compute_codes(column)
    names = ("", *column.drop_nulls().unique().sort())
    return len(names) <= MAX_CLASSES and any(
        other.n_unique() > 1 and not find_label_proxy(other, labels, names, column.name)
        for other in frame
        if other.dtype == pl.String
        and other.name != column.name
        and (has_label_word(other.name) or _has_benign_value(other))
        and _can_hold_labels(other)
    )


def _list_label_like_names(frame: pl.DataFrame) -> list[str]:
    names = (name for name in frame.columns if is_label_name(name) or "label" in split_words(name))
    return [name for name in names if _can_hold_labels(frame.get_column(name))]


def _has_benign_value(column: pl.Series) -> bool:
    return column.dtype == pl.String and column.str.contains(_BENIGN_VALUE).any()


def _has_class_values(column: pl.Series) -> bool:
    is_property = is_traffic_property(column.name)
    return not is_property and _can_hold_labels(column) and are_class_values(column.unique())


def _can_hold_labels(column: pl.Series) -> bool:
    """Return False if `column` holds non-integer numbers, addresses, times or placeholders."""
    if _is_nested(column):
        return False
    sample = column[sample_indices(len(column), _SAMPLE_ROWS)].drop_nulls()
    if sample.dtype != pl.String:
        return not (sample.filter(sample.is_finite()) % 1 != 0).any()
    if len(sample) and sample.is_in(_PLACEHOLDER_LABELS).all():
        return False
    identifier = find_text_identifier(sample)
    return identifier is None or identifier[0] not in ("address", "time")
