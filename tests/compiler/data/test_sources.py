import csv
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from attrs import evolve

from tcc.compiler.data.describe import describe_dataset
from tcc.compiler.data.load import load_dataset
from tcc.compiler.data.public_datasets import PUBLIC_DATASETS
from tcc.dsl.data_settings import Data, Dataset
from tcc.runtime.errors import TccError
from tests.data import create_flow_table, save_csv

SETTINGS = Data(source=Dataset("mawiflow-2016"))


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    """Serve one file on loopback as the public data set, and yield its path."""
    file = save_csv(create_flow_table(), tmp_path / "served/2016_01.csv")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=file.parent))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    local_dataset = evolve(
        PUBLIC_DATASETS["mawiflow-2016"],
        url=f"http://127.0.0.1:{server.server_port}/",
        files={file.name: hashlib.sha256(file.read_bytes()).hexdigest()},
    )
    monkeypatch.setitem(PUBLIC_DATASETS, "mawiflow-2016", local_dataset)
    monkeypatch.setenv("TCC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield file
    server.shutdown()
    server.server_close()


def test_download_is_cached(served_file):
    load_dataset(SETTINGS)
    served_file.unlink()
    assert load_dataset(SETTINGS).audit.rows == 600


def test_corrupt_cache_is_downloaded_again(served_file, tmp_path):
    load_dataset(SETTINGS)
    (cached_path,) = (tmp_path / "cache").rglob("*.csv")
    cached_path.write_text("a,label\n1,x\n")
    assert load_dataset(SETTINGS).audit.rows == 600


def test_wrong_checksum_raises_and_caches_nothing(served_file, tmp_path):
    save_csv(create_flow_table(seed=1), served_file)
    with pytest.raises(TccError, match="its checksum is wrong"):
        load_dataset(SETTINGS)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_failed_download_suggests_data_option(served_file):
    served_file.unlink()
    with pytest.raises(TccError, match=r"(?s)404.*--data"):
        load_dataset(SETTINGS)


def test_describe_and_local_path_skip_download(served_file, tmp_path):
    assert describe_dataset(SETTINGS) == (58, ("0", "1"))
    assert load_dataset(Data(source=Dataset("mawiflow-2016", served_file.parent))).audit.rows == 600
    assert not (tmp_path / "cache").exists()


def test_urls_and_checksums_match_published_list(shared):
    with (shared / "data/downloads.csv").open() as file:
        expected = {tuple(row.values()) for row in csv.DictReader(file)}
    assert expected == {
        (name, dataset.url + file, sha256)
        for name, dataset in PUBLIC_DATASETS.items()
        for file, sha256 in dataset.files.items()
        if name in {row[0] for row in expected}
    }
