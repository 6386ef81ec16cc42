import numpy as np

from tcc.runtime.inference.exit_rule import (
    MAX_SCORE,
    UNREACHABLE_THRESHOLD,
    compute_predictions,
    find_accepting_exits,
)


def test_int8_softmax_gives_multiples_of_256():
    levels = np.arange(128, 256)
    _, scores = compute_predictions(np.float32([levels, 256 - levels]).T / 256)
    assert scores.tolist() == (levels * 256).tolist()


def test_tie_selects_first_class_and_nan_scores_zero():
    predicted, scores = compute_predictions(np.float32([[0.5, 0.5], [0, 1], [np.nan, np.nan]]))
    assert (predicted.tolist(), scores.tolist()) == ([0, 1, 0], [MAX_SCORE // 2, MAX_SCORE, 0])


def test_first_exit_reaching_class_threshold_accepts_event():
    thresholds = np.int32([[100, UNREACHABLE_THRESHOLD], [50, 70]])
    predicted = np.int32([[0, 0, 1, 1], [1, 0, 1, 1]])
    scores = np.int32([[100, 99, MAX_SCORE, MAX_SCORE], [0, 50, 70, 69]])
    assert find_accepting_exits(predicted, scores, thresholds).tolist() == [0, 1, 1, 2]


def test_zero_threshold_accepts_outputs_that_are_not_probabilities():
    outputs = np.array([[[-7.5, -2.0], [1e6, 3.0]]], np.float32)
    predicted, scores = compute_predictions(outputs)
    assert predicted.tolist() == [[1, 0]]
    assert find_accepting_exits(predicted, scores, np.zeros((1, 2), np.int32)).tolist() == [0, 0]
