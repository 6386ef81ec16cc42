from typing import get_args

import pytest

from tcc.compiler.ir.ops import Op


@pytest.mark.parametrize("op_type", get_args(Op))
def test_op_defines_traits_without_inheriting_them(op_type):
    assert "traits" in vars(op_type)
