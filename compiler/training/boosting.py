"""The LightGBM setup that the baseline and distillation share."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from tcc.compiler.data.dataset import Examples

if TYPE_CHECKING:
    from lightgbm import Booster


def create_booster(
    training: Examples,
    validation: Examples,
    class_count: int,
    text_columns: Sequence[int],
    **options: object,
) -> "Booster":
    """Return a deterministic booster with no trees. `options` are further LightGBM parameters."""
    import lightgbm

    is_binary = class_count == 2
    parameters = {
        "objective": "binary" if is_binary else "multiclass",
        "num_class": 1 if is_binary else class_count,
        "min_data_in_bin": 1,
        # A rare class has a Hessian near 0, so without this and `lambda_l2` its steps diverge.
        "max_delta_step": 2,
        "num_threads": 1,  # OpenMP's threads spin, which is far slower on a busy machine
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "verbosity": -1,
        **options,
    }
    create_set = partial(
        lightgbm.Dataset, categorical_feature=list(text_columns), params=parameters
    )
    training_set = create_set(training.inputs, training.labels)
    booster = lightgbm.Booster(parameters, training_set)
    booster.add_valid(create_set(validation.inputs, validation.labels, training_set), "validation")
    return booster
