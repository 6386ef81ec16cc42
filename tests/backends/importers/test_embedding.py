import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcc.backends.importers.tflite.read import read_tflite
from tcc.compiler.quantization.reference import run_reference
from tcc.runtime.errors import TccError
from tests.backends.models import ModelBuilder, run_tflite_micro


def make_column_embedding(row_counts, first_rows, table_rows):
    """Return `gather(table, minimum(cast(x), limits) + offsets)` for two columns."""
    model = ModelBuilder((1, 2))
    indices = model.add_unary("CAST", model.input, None, 0, "int32")
    for op_name, options, values in (
        ("MINIMUM", None, np.subtract(row_counts, 129)),
        ("ADD", "AddOptions", np.add(first_rows, 128)),
    ):
        inputs = [indices, model.add_int32_constant([values])]
        output = model.add_tensor((1, 2), dtype="int32")
        indices = model.add_operator(op_name, inputs, output, options)
    table = model.add_random_constant([table_rows, 3])
    output = model.add_tensor_like(table, [1, 2, 3])
    return model.serialize(model.add_operator("GATHER", [table, indices], output, "GatherOptions"))


def test_column_tables_match_tflite_micro_for_every_level():
    data = make_column_embedding((4, 200), (2, 6), table_rows=210)
    model, inputs = read_tflite(data), np.arange(-128, 128).astype(np.int8).repeat(2).reshape(-1, 2)
    assert model.graph.nodes[0].op.row_counts == (4, 200)
    assert_array_equal(run_reference(model, inputs), run_tflite_micro(data, inputs))


@pytest.mark.parametrize(
    ("row_counts", "first_rows", "message"),
    [
        ((4, 5), (0, 3), r"must be consecutive, got first rows \[0 3\] and row counts \[4 5\]"),
        ((0, 5), (0, 0), "must be consecutive"),
        ((4, 7), (0, 4), "rows 0 to 10, but the table has 10 rows"),
        ((4, 5), (-1, 3), "rows -1 to 7, but the table has 10 rows"),
    ],
)
def test_importer_rejects_invalid_row_ranges(row_counts, first_rows, message):
    with pytest.raises(TccError, match=message):
        read_tflite(make_column_embedding(row_counts, first_rows, table_rows=10))
