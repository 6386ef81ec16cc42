"""Locates external data sets and models, in the directory that TCC_SHARED names."""

from tcc.compiler.data.public_datasets import PUBLIC_DATASETS, download_dataset
from tests.conftest import SHARED


class MissingInputError(Exception):
    """Raised when a table cannot be measured because a data set or a package is missing."""


def require_shared_path(path):
    if not (SHARED / path).exists():
        raise MissingInputError(f"{path} is missing from TCC_SHARED ({SHARED})")
    return SHARED / path


def locate_iscx():
    return _find_or_download_dataset("data/iscx/12class-payload", "iscx-12")


def list_mawiflow_months():
    return sorted(_find_or_download_dataset("data/mawiflow", "mawiflow-2016").glob("2016_*"))


def _find_or_download_dataset(path, name):
    return (
        SHARED / path if (SHARED / path).is_dir() else download_dataset(name, PUBLIC_DATASETS[name])
    )
