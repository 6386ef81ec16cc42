"""Fixtures for builds whose names would parse as markup, C or formulas if left unescaped."""

import polars as pl
import pytest

from tcc.cli import main
from tests.data import create_flow_table, save_csv
from tests.report.names import CLASSES, COLUMNS, FILES, SPEC_NAME, VALUES
from tests.specs import write_spec

DATA = 'data { source = table("flows.csv") }\ntrain { epochs = 8 }\nbudget { latency < 1 ms }\n'
FIRMWARE_MODEL = "model m { dense(8), relu, dense(classes) }"
CASCADE_MODEL = """
model m {
  dense(6), relu, exit "<u>*/" { dense(classes) }
  on cloud { dense(12), relu, dense(classes) }
}
device { target = nucleo-f401re }
thresholds { using = nsga2(20, generations = 5), rejected <= 40%, pick = error }
"""


def create_renamed_flows(count, seed):
    renamed_columns = pl.col("label").replace(CLASSES), pl.col("proto").replace(VALUES)
    return create_flow_table(count, seed).with_columns(renamed_columns).rename(COLUMNS)


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A directory with builds in firmware/ and cascade/, their eval reports, and data in new/."""
    directory = tmp_path_factory.mktemp("awkward")
    save_csv(create_renamed_flows(1500, 0), directory / "flows.csv")
    for seed, name in enumerate(FILES, 1):
        save_csv(create_renamed_flows(200, seed), directory / "new" / name)
    for build_name, model, target in (
        ("firmware", FIRMWARE_MODEL, "nucleo-f401re"),
        ("cascade", CASCADE_MODEL, "edge-cloud"),
    ):
        spec, output_directory = (
            write_spec(directory, DATA + model, SPEC_NAME),
            directory / build_name,
        )
        assert main(["build", str(spec), "--target", target, "--out", str(output_directory)]) == 0
        assert (
            main(
                [
                    "eval",
                    str(output_directory),
                    str(directory / "new"),
                    "--report",
                    f"{output_directory}.html",
                ]
            )
            == 0
        )
    return directory
