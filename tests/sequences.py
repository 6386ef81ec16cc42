"""Synthetic packet sequences, and their tables in each layout that tcc reads."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

STORED_COUNT = 30


def create_sequence_table(row_count=60, seed=0, max_length=24):
    """Return a table of lists with two classes, which differ in the first packet's size."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(row_count):
        length = int(rng.integers(3, max_length + 1))
        first_size = int(rng.integers(100, 110)) + 400 * (index % 2)
        rows.append(
            {
                "label": ("chat", "video")[index % 2],
                "time": 1.7e9 + index,
                "sizes": [first_size, *rng.integers(1, 1461, length - 1).tolist()],
                "directions": [1, *rng.choice([1, -1], length - 1).tolist()],
                "gaps": [0.0, *(rng.integers(0, 32, length - 1) / 1e3).tolist()],
            }
        )
    return pl.DataFrame(rows)


def list_signed_sizes(table):
    return [np.multiply(*pair).tolist() for pair in table.select("sizes", "directions").rows()]


def pad_list(items, length=STORED_COUNT, padding=0):
    return [*items, *[padding] * length][:length]


def convert_to_ppi(row):
    """Return CESNET's matrix: inter-packet times in ms, directions, sizes and push flags."""
    gaps_ms = [round(gap * 1e3) for gap in row["gaps"]]
    return [gaps_ms, row["directions"], row["sizes"], [1] * len(gaps_ms)]


def convert_to_nfstream(row, header_bytes=0, length=60):
    """Return NFStream's columns for `row`, with an empty packet before each packet with payload."""
    sizes, directions, gaps_ms = [], [], []
    for gap_ms, direction, size, _ in zip(*convert_to_ppi(row), strict=True):
        sizes += [header_bytes, size + header_bytes]
        directions += [int(direction > 0), int(direction < 0)]
        gaps_ms += [gap_ms // 2, gap_ms - gap_ms // 2]
    lists = {"splt_direction": directions, "splt_ps": sizes, "splt_piat_ms": gaps_ms}
    texts = {name: str(pad_list(items, length, -1)) for name, items in lists.items()}
    return {"protocol": 6, "bidirectional_packets": len(sizes), **texts, "label": row["label"]}


def convert_to_ipfixprobe(row):
    times = (datetime(2022, 10, 1) + timedelta(seconds=time) for time in np.cumsum(row["gaps"]))
    lists = {
        "int8* PPI_PKT_DIRECTIONS": row["directions"],
        "uint16* PPI_PKT_LENGTHS": row["sizes"],
        "time* PPI_PKT_TIMES": [time.isoformat(timespec="microseconds") for time in times],
    }
    texts = {name: f"[{'|'.join(map(str, items))}]" for name, items in lists.items()}
    return {"uint8 PROTOCOL": 6, **texts}


def convert_to_columns(row):
    lists = zip(("IPT", "DIR", "SIZE"), convert_to_ppi(row), strict=False)
    return {
        f"{prefix}_{number}": item
        for prefix, items in lists
        for number, item in enumerate(pad_list(items), 1)
    }


def save_table(rows, path):
    frame = pl.DataFrame(rows)
    writers = {".csv": frame.write_csv, ".parquet": frame.write_parquet}
    writers |= {".jsonl": frame.write_ndjson, ".json": frame.write_json}
    path.parent.mkdir(parents=True, exist_ok=True)
    writers[path.suffix](path)
    return path
