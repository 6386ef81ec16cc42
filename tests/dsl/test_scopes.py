import pytest

from tests.specs import collect_diagnostics, load_spec_text


@pytest.mark.parametrize(
    ("layers", "expected_span", "expected_text"),
    [
        ("rleu", "rleu", "did you mean `relu`?"),
        ("softmax", "softmax", "ends in logits"),
        ("skip | skip | maxpol(2)", "maxpol", "did you mean `maxpool`?"),
        ("repeat 0 { conv(8) }", "conv(8)", "needs `kernel`"),
        ("relu(3)", "3", "takes at most 0 arguments, got 1"),
        ("conv(8, 3, strid = 2)", "strid", "did you mean `stride`?"),
        ("conv(8, 3, filters = 2)", "filters", "given twice"),
        ("conv(filters = 8, 3)", "3", "needs a name"),
        ("conv(8, 3, valid)", "valid", "a plain number"),
        ("conv(8, 3, 1, vaild)", "vaild", "did you mean `valid`?"),
        ("dense(clases)", "clases", "did you mean `classes`?"),
        ("conv(8, 3 | 0 | 5)", "0", "must be from 1"),
        ("conv(-8, 3)", "-8", "must be from 1"),
        ("conv(8, [1, 2, 3])", "[1, 2, 3]", "expected 2 values"),
        ("conv(8 ms, 3)", "8 ms", "got a time"),
        ("dense(1G)", "1G", "must be from 1 to 1,048,576"),
        ("dense(7 / 2)", "7 / 2", "`//` divides and rounds down"),
        ("dense(7 // 0)", "7 // 0", "division by zero"),
        ("dense(same + 1)", "same", "expected a number"),
        ("dense(9..3)", "9..3", "`9..3` is empty"),
        ("dense(1..9 by 0)", "0", "above 0"),
        ("dense(1..9 by 0.5)", "1..9 by 0.5", "expected an integer, got 1.5"),
        ("dense(1..1e12)", "1..1e12", "the limit is 1,000,000"),
        ("dropout(0.1..0.5)", "0.1..0.5", "needs a step"),
        ("dropout(1)", "1", "must be below 1"),
        ("repeat 1M { relu }", "1M", "from 0 to 1,000, got 1,000,000"),
        ("on clod { relu }", "clod", "did you mean `cloud`?"),
    ],
)
def test_invalid_layer_is_reported_in_unused_block(tmp_path, layers, expected_span, expected_text):
    [(marked_text, message, hint)] = collect_diagnostics(
        load_spec_text, tmp_path, f"block unused {{ {layers} }}"
    )
    assert marked_text == expected_span
    assert expected_text in f"{message} {hint}"


@pytest.mark.parametrize(
    ("text", "expected_span", "expected_text"),
    [
        ("block a { a }", "a", "recursive: a -> a"),
        ("block a { skip | b }\nblock b { repeat 0 { a } }", "a", "recursive: a -> b -> a"),
        ("block conv { relu }", "conv", "built-in layer"),
        ("block a(n, n) { }", "n", "is already defined"),
        ("block a(channels) { }", "channels", "is already defined"),
        ("block a(n) { b }\nblock b { dense(n) }", "n", "unknown name"),
        ("block a(n) { }\nmodel m { a }", "a", "needs `n`"),
        ("block a { }\nblock a { }", "a", "defined twice"),
    ],
)
def test_invalid_block_is_reported(tmp_path, text, expected_span, expected_text):
    [(marked_text, message, _)] = collect_diagnostics(load_spec_text, tmp_path, text)
    assert marked_text == expected_span
    assert expected_text in message
