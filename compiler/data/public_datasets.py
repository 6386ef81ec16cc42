"""The public data sets that `dataset(...)` names, and their download."""

import sys
from pathlib import Path

from attrs import frozen

from tcc.runtime.cache import get_cache_directory
from tcc.runtime.errors import TccError

_DOWNLOAD_TIMEOUT_S = 30


@frozen(kw_only=True)
class PublicDataset:
    url: str  # of the directory
    files: dict[str, str]  # name: SHA-256
    # Known beforehand, so that a model can be costed without downloading anything.
    classes: tuple[str, ...]
    column_count: int | None = None  # of a table
    has_sequences: bool = False


PUBLIC_DATASETS = {
    # ISCX VPN-nonVPN 2016 (Draper-Gil et al.), as preprocessed by Wang et al. 2017.
    "iscx-12": PublicDataset(
        url="https://raw.githubusercontent.com/lulu-cloud/"
        "Pytorch-Encrypted-Traffic-Classification-with-1D_CNN/"
        "4d04527d20493b050aa0da4135e4bf84b5874244/data/12class/SessionL7/",
        files={
            "t10k-images-idx3-ubyte.gz": (
                "d7d6494907cc2da52e8715f6d6f98b2f03ebe3f2bd6db78dfc8d80782646b2c2"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "741982295ec8d98cf52fd55ec89b8f16600c2d6e71fb7e471cdd50249a5f9d27"
            ),
            "train-images-idx3-ubyte.gz": (
                "4007b1f6d2cf3588b44a5c80e109309237d30eda502b217b916672fb18acfcc0"
            ),
            "train-labels-idx1-ubyte.gz": (
                "d2dbae6ed821a1ab639662e861b6c78eaa1dee84a0516c22798d96e7ca791968"
            ),
        },
        classes=tuple(map(str, range(12))),
    ),
    # MAWIFlow samples (Simioni et al.), labelled by MAWILab.
    "mawiflow-2016": PublicDataset(
        url="https://raw.githubusercontent.com/jasimioni/ids-ee-offload/"
        "f6f9f73ec608f982645abee283f403ffb6f21ac1/dataset/",
        files={
            "2016_01.csv": "9d38e5657fcc6685b42f43a5486897b550f686f1175b75d7e1a521818e904c32",
            "2016_02.csv": "2eb9c53289e8493a930b36e04c8e48ced92645a0b38e3b0fae04744c1cb07fce",
            "2016_03.csv": "b17f4e85b6499128c80538f6e6ac075326a59bc0a3638d39696e6ed424ecdf52",
            "2016_04.csv": "a3a712a08fff3f759e44b48c962256444a568e92d636bca9b0f2d300c7749e13",
            "2016_05.csv": "12e30a1add2c15b19aadc7456a922ca4a28b34be105685322d3269537b00a847",
            "2016_06.csv": "81a0f49ca053194abcb4396d0eed7a18f3b6bed5e881a13dcae0a53bd5052832",
            "2016_07.csv": "0bb359b185de8e64d6c8547c3a64b2a0f0e47161167e15fdac947d3160266d25",
            "2016_08.csv": "2335dfe75c1462dc692d00ca37369c3bb2d5af35079087cbcf40ccee0cbe1c33",
            "2016_09.csv": "2969d9b5bc5bc46f363f3bb365e2552ef33d0cc730173383164aa16c282ee606",
            "2016_10.csv": "5228c55c1190a10cb9f0c1d8eb6cc412402948fcf71cab4adde3720a5047435f",
            "2016_11.csv": "1039a271f2a7bb0b795aacb1c9188095b01b3fea459c6140d43640277bbef0cb",
            "2016_12.csv": "7a827a346bd7e121dd8b018c90c35f8f2c18fe8ea8c48dbe0a901a7427f91263",
        },
        classes=("0", "1"),
        column_count=58,
    ),
    # CESNET-TLS-Year22 (Hynek et al. 2024, doi:10.5281/zenodo.10608607), (c) CESNET, CC BY 4.0:
    # 300 flows of each category from October 2022, as sampled in this repository.
    "cesnet-tls-year22": PublicDataset(
        url="https://raw.githubusercontent.com/jairowjp/cesnet-tls-classification/"
        "df94845193680d1b99dbe428e87144bea910cd31/data/samples/",
        files={
            "muestra_prueba_octubre.parquet": (
                "778a35824c86b1bc25b65739039280874feb0fec0432322a710d407eaaed128c"
            ),
        },
        classes=(
            *("Advertising", "Analytics & Telemetry", "Antivirus", "Authentication"),
            *("File sharing", "Games", "Information systems", "Instant messaging"),
            *("Internet banking", "Location", "Mail", "Media", "Music", "Notifications"),
            *("Other APIs", "Other services", "Remote desktop", "Search", "Social"),
            *("Software updates", "Videoconferencing", "Virtual assistant", "Weather"),
        ),
        has_sequences=True,
    ),
}


def download_dataset(name: str, dataset: PublicDataset) -> Path:
    """Download each file of `dataset` that has no valid cached copy, and return the directory."""
    import pooch

    directory = get_cache_directory() / "datasets" / name
    downloader = pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_S)
    pooch.get_logger().setLevel("WARNING")

    def download_file(url: str, *arguments: object) -> None:
        print(f"downloading {url}", file=sys.stderr)
        downloader(url, *arguments)

    for file, sha256 in dataset.files.items():
        url = dataset.url + file
        try:
            pooch.retrieve(url, f"sha256:{sha256}", file, directory, downloader=download_file)
        except (OSError, ValueError) as error:
            cause = f"its checksum is wrong: {error}" if "SHA256" in str(error) else error
            hint = f"If you have a copy of {name}, pass its directory with --data"
            raise TccError(f"cannot download {url}: {cause}\n{hint}") from None
    return directory
