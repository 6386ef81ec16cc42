"""The build stage that scores the baselines. Its cache key depends on the data, not the model."""

from tcc.compiler.data.dataset import SplitDataset
from tcc.compiler.metrics import Scores
from tcc.compiler.training import baseline
from tcc.pipeline.runner import StageRunner


def run_baseline_stage(
    dataset: SplitDataset, benign: int | None, runner: StageRunner
) -> dict[str, Scores]:
    """Return the baselines' held-out scores by name. `benign` is a class index."""
    if len(dataset.classes) < 2:
        return {}
    data = baseline.create_baseline_data(dataset, benign)
    scores = {baseline.MAJORITY: baseline.score_majority_class(data)}
    try:
        result = runner.run_cached(
            "baselines",
            data.list_cache_inputs(),
            Scores,
            lambda on_progress: ({}, baseline.score_boosting(data, on_progress)),
        )
    except OSError as error:  # LightGBM's wheel links to the system's OpenMP library
        runner.add_warnings(
            f"the {baseline.BOOSTING} baseline is omitted, since LightGBM cannot load ({error}): "
            "install the OpenMP library, which is libgomp1 on Debian"
        )
        return scores
    return scores | {baseline.BOOSTING: result.record}
