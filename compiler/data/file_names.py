"""Infer subsets and classes from the names of a source's files and directories."""

import re
from collections.abc import Collection
from pathlib import Path
from string import digits

from attrs import frozen

from tcc.runtime.errors import TccError

_TEST_WORD = re.compile(r"((?<![A-Za-z])(t10k|test(ing)?|TEST(ING)?)|Test(ing)?)(?![a-z])")
_TRAIN_WORD = re.compile(r"((?<![A-Za-z])(train(ing)?|TRAIN(ING)?)|Train(ing)?)(?![a-z])")
_VALIDATION_WORD = re.compile(r"(?i)(?<![a-z])(val|valid|validation|dev)(?![a-z])")
_EXTENSIONS = re.compile(
    r"(\.(csv|tsv|txt|data|parquet|pq|arff|log|labeled|binetflow|(nd)?jsonl?|xlsx|npz|pcap(ng)?"
    r"(_flow|_iscx)?|gz|xz|zstd?|bz2|lz4))+$",
    re.IGNORECASE,
)
_SEPARATORS = "-_. +"
_PART_NUMBER = re.compile(r"^\d+[-_. ]+|([-_. ]+\(?\d+\)?)+$")
# Words that name a period or a part of a data set, and so no class.
_PARTITION_WORD = re.compile(
    r"\b((mon|tues|wednes|thurs|fri|satur|sun)day|mon|tue|wed|thu|fri|sat|sun"
    r"|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?|morning|afternoon|evening|night|hour|day|week|month"
    r"|part|chunk|shard|batch|run|fold|val|valid|validation|old|new|first|second|copy)\b"
)
_GENERIC_NAME = re.compile(r"[a-z]?|data(set)?|flows?|traffic|features|samples?|output|conn")


def has_test_word(name: str) -> bool:
    """Return whether `name` has a word for test data, as in t10k-images or KDDTest+."""
    return bool(_TEST_WORD.search(name))


def is_test_name(name: str) -> bool:
    """Return whether `name` has a word for test data and none for training data."""
    return has_test_word(name) and not _TRAIN_WORD.search(name)


def find_test_files(paths: Collection[Path], *, refuse_uncertain: bool) -> set[Path]:
    """Return the `paths` whose names mark them as test data.

    A name is unambiguous if it starts with "test", or if a training file has the same prefix, as
    KDDTrain+ has for KDDTest+. Any other, such as speed_test.csv, raises if `refuse_uncertain`.
    """
    candidates = {path for path in paths if is_test_name(path.name)}
    if candidates == set(paths):
        return set()
    prefixes = {""} | {_get_prefix(path, _TRAIN_WORD) for path in paths if path not in candidates}
    test_paths = {path for path in candidates if _get_prefix(path, _TEST_WORD) in prefixes}
    if refuse_uncertain and (ambiguous_paths := sorted(candidates - test_paths)):
        settings = "".join(f'\n  test = "{path}"' for path in ambiguous_paths[:6])
        raise TccError(
            f"cannot tell whether {ambiguous_paths[0].name} is test data: no training file has a "
            "matching name. If it is not, set `split = file`, `time` or `random` in the spec's "
            f"data section, or use --set data.split=random. If it is, set:{settings}"
        )
    return test_paths


def find_unassigned_files(paths: Collection[Path], root: Path) -> list[Path]:
    """Return the `paths` that name no subset, if others name a training set and a test set."""
    test_paths = find_test_files(paths, refuse_uncertain=False)
    names = {path: path.relative_to(root).as_posix() for path in paths if path not in test_paths}
    if not test_paths or not any(map(_TRAIN_WORD.search, names.values())):
        return []
    patterns = _TRAIN_WORD, _VALIDATION_WORD
    return [path for path, name in names.items() if not any(word.search(name) for word in patterns)]


def get_class_name(path: Path) -> str:
    """Return the class in a file's name: `chat` for chat.csv, chat_2.csv or chat_train.csv.gz."""
    stem = _EXTENSIONS.sub("", path.name)
    name = _TRAIN_WORD.sub("", _TEST_WORD.sub("", stem)).strip(_SEPARATORS)
    return _PART_NUMBER.sub("", name) or stem


def are_class_names(paths: Collection[Path]) -> bool:
    """Return whether `paths` are named for classes, and not numbered or dated."""
    classes = set(map(get_class_name, paths))
    if len({name.rstrip(digits) for name in classes}) < len(classes):
        return False  # chat1 and chat2 may be one class, and http2 and http3 two
    names = {" ".join(re.findall(r"[^\W\d_]+", name)).lower() for name in classes}
    return len(names) > 1 and not any(
        _PARTITION_WORD.search(name) or pattern.fullmatch(name)
        for name in names
        for pattern in (_GENERIC_NAME, _TEST_WORD, _TRAIN_WORD)
    )


def _get_prefix(path: Path, pattern: re.Pattern[str]) -> str:
    """Return the file name's lower-case prefix before `pattern`, or its stem if none matches."""
    return pattern.split(_EXTENSIONS.sub("", path.name))[0].strip(_SEPARATORS).lower()


@frozen
class PublishedSplit:
    train: Path
    validation: Path | None
    test: Path | None


def find_published_split(path: Path) -> PublishedSplit:
    """Return the train, validation and test subdirectories of `path`, or else it as `train`."""
    directories = [directory for directory in path.glob("[!._]*") if directory.is_dir()]
    subsets = {_get_subset_name(directory.name): directory for directory in directories}
    if "train" in subsets and None not in subsets and len(subsets) == len(directories) > 1:
        return PublishedSplit(subsets["train"], subsets.get("validation"), subsets.get("test"))
    return PublishedSplit(path, None, None)


def _get_subset_name(name: str) -> str | None:
    if name.lower() in ("train", "training"):
        return "train"
    if name.lower() in ("val", "valid", "validation", "dev"):
        return "validation"
    return "test" if is_test_name(name) else None
