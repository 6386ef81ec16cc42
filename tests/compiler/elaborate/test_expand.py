import pytest

from tcc.compiler.elaborate.expand import elaborate_model
from tcc.compiler.ir import ops
from tcc.compiler.ir.window import create_window
from tests.specs import DATA, HEAD, collect_diagnostics, load_spec_text


def elaborate_layers(directory, layers, blocks="", length=64):
    return elaborate_model(
        load_spec_text(directory, f"{DATA}{blocks}\nmodel m {{ {layers} }}"), length, "abc"
    )


def list_shapes(graph):
    return [str(graph.shapes[node.name]) for node in graph.nodes]


@pytest.mark.parametrize(
    ("layers", "op"),
    [
        ("conv(8, 3)", ops.Conv(8, create_window((1, 3), (1, 1), "same"))),
        (
            "conv(8, padding = valid, kernel = 5)",
            ops.Conv(8, create_window((1, 5), (1, 1), "valid")),
        ),
        ("reshape(8, 8, 1), conv(4, 3, 2)", ops.Conv(4, create_window((3, 3), (2, 2), "same"))),
        (
            "reshape(8, 8, 1), conv(4, 3x5, [1, 2])",
            ops.Conv(4, create_window((3, 5), (1, 2), "same")),
        ),
        (
            "resize(2, 2), maxpool(2), conv(4, 3)",
            ops.Conv(4, create_window((3, 3), (1, 1), "same")),
        ),
        (
            "reshape(16, 4), depthwise(3, 2, same, 2)",
            ops.Depthwise(create_window((1, 3), (1, 2), "same"), 2),
        ),
        ("maxpool(3)", ops.Pool("max", create_window((1, 3), (1, 3), "valid"))),
        ("avgpool(3, 2, same)", ops.Pool("average", create_window((1, 3), (1, 2), "same"))),
        ("global_maxpool", ops.GlobalPool("max")),
        ("embed(4)", ops.Embed(4)),
        ("crop(9)", ops.Slice(0, 9)),
        ("relu6", ops.Clamp(high=6)),
        ("batchnorm()", ops.BatchNorm()),
        ("dropout(25%)", ops.Dropout(0.25)),
        ("pad_to(70)", ops.Pad(ops.Shape(0, 0, 0), ops.Shape(0, 6, 0))),
        ("flatten, pad_to(70)", ops.Pad(ops.Shape(0, 0, 0), ops.Shape(0, 0, 6))),
    ],
)
def test_layer_converts_to_expected_op(tmp_path, layers, op):
    assert elaborate_layers(tmp_path, f"{layers}, dense(classes)").nodes[-2].op == op


def test_identity_layers_add_no_nodes(tmp_path):
    graph = elaborate_layers(tmp_path, "pad_to(64), skip, dropout(0), dense(classes), flatten")
    assert [node.name for node in graph.nodes] == ["dense_1"]


@pytest.mark.parametrize(
    ("expression", "units"),
    [
        ("channels-2", 8),
        ("2*channels-2", 18),
        ("2 * (channels - 2)", 16),
        ("channels - 3 - 2", 5),
        ("channels // 4 + classes", 5),
        ("channels * 1.5", 15),
        ("channels * 50%", 5),
        ("1K / channels", 100),
    ],
)
def test_arithmetic_evaluates_layer_argument(tmp_path, expression, units):
    graph = elaborate_layers(tmp_path, f"conv(10, 1), dense({expression}), dense(classes)")
    assert graph.nodes[1].op == ops.Dense(units)


def test_block_evaluates_arguments_once_per_call(tmp_path):
    block = "block wide-narrow(n, wide = n * 4) { conv(wide, 1), conv(n, 1) }"
    graph = elaborate_layers(
        tmp_path, f"conv(3, 1), repeat 2 {{ wide-narrow(channels + 1) }}, {HEAD}", block
    )
    assert list_shapes(graph) == ["64x3", "64x16", "64x4", "64x20", "64x5", "5", "3"]


def test_residual_adds_input_or_shortcut(tmp_path):
    identity_block = "residual { conv(channels, 3) }"
    projection_block = "residual { conv(8, 3, 2) } shortcut { conv(8, 1, 2) }"
    graph = elaborate_layers(tmp_path, f"{identity_block}, {projection_block}, {HEAD}")
    assert {node.name: node.inputs for node in graph.nodes[:5]} == {
        "conv_1": ("input",),
        "add_1": ("conv_1", "input"),
        "conv_2": ("add_1",),
        "conv_3": ("add_1",),
        "add_2": ("conv_2", "conv_3"),
    }


@pytest.mark.parametrize(
    ("branches", "shapes"),
    [
        ("conv(4, 3), skip", ["64x4", "64x5"]),
        ("conv(4, 3, 2), global_maxpool, crop(6)", ["32x4", "1", "6x1", "128", "6", "135"]),
    ],
)
def test_concat_flattens_only_if_positions_differ(tmp_path, branches, shapes):
    graph = elaborate_layers(tmp_path, f"concat {{ {branches} }}, dense(classes)")
    assert list_shapes(graph)[:-1] == shapes


def test_crop_concat_and_input_are_valid_names(tmp_path):
    spec = load_spec_text(
        tmp_path,
        f"""{DATA}
        block crop(input, concat) {{ repeat concat {{ conv(input, 1) }} }}
        block input {{ relu }}
        block concat {{ relu6 }}
        model input {{
          crop(4, 2), input
          concat
          exit concat {{ {HEAD} }}, exit input {{ {HEAD} }}
        }}""",
    )
    graph = elaborate_model(spec, 8, "ab")
    assert [node.name for node in graph.nodes[:4]] == ["conv_1", "conv_2", "relu_1", "relu6_1"]
    assert [point.name for point in graph.exits] == ["concat", "input"]


def test_exits_branch_from_backbone_on_their_tier(tmp_path):
    early_exits = "repeat 2 { conv(4, 3), exit early { dense(classes) } }"
    graph = elaborate_layers(tmp_path, f"{early_exits}, on cloud {{ relu }}, dense(classes)")
    assert [(exit_point.name, exit_point.tensor) for exit_point in graph.exits] == [
        ("early", "dense_1"),
        ("early2", "dense_2"),
        ("output", "dense_3"),
    ]
    assert [node.tier for node in graph.nodes] == ["device"] * 4 + ["cloud"] * 2
    assert graph.nodes[4].inputs == ("conv_2",)


def test_final_named_exit_replaces_default_exit(tmp_path):
    graph = elaborate_layers(tmp_path, "conv(4, 3), exit last { dense(classes) }")
    assert [exit_point.name for exit_point in graph.exits] == ["last"]


def test_node_span_refers_to_call_in_model(tmp_path):
    graph = elaborate_layers(tmp_path, "\nb\ndense(classes)", "block b { relu }")
    assert [node.span.text for node in graph.nodes] == ["b", "dense(classes) }"]


@pytest.mark.parametrize(
    ("layers", "marked_text", "expected_text"),
    [
        (f"conv(8, 65, 1, valid), {HEAD}", "conv(8, 65, 1, valid)", "65 does not fit an input of"),
        (f"shrink(8), shrink(9), {HEAD}", "shrink(9)", "in the block's layer at"),
        (f"shrink(0), {HEAD}", "0", "`size` must be from 1"),
        (f"residual {{ conv(8, 3) }}, {HEAD}", "residual { conv(8, 3) }", "64x8 and 64x1"),
        (f"conv(8, 3x3), {HEAD}", "conv(8, 3x3)", "2-D window"),
        (f"reshape(9, 9, 1), maxpool(3), {HEAD}", "reshape(9, 9, 1)", "cannot reshape 64 values"),
        (f"pad_to(60), {HEAD}", "pad_to(60)", "length 64 to 60"),
        (f"relu, embed(4), {HEAD}", "embed(4)", "requires an unchanged input, got `relu_1`"),
        (f"crop(65), {HEAD}", "crop(65)", "cannot keep 65 positions of an input of length 64"),
        (f"flatten, crop(8), {HEAD}", "crop(8)", "`crop` needs a 1-D sequence, got 64"),
        (f"reshape(8, 8, 1), crop(2), {HEAD}", "crop(2)", "got 8x8x1"),
        (f"concat {{ skip, on cloud {{ }} }}, {HEAD}", "on cloud { }", "inside a concat"),
        (f"concat {{ skip, exit e {{ }} }}, {HEAD}", "exit e { }", "inside a concat"),
        (f"concat {{ relu }}, {HEAD}", "concat { relu }", "2 or more branches, got 1"),
        (f"concat {{ relu, maxpool(65) }}, {HEAD}", "maxpool(65)", "65 does not fit"),
        (f"concat, {HEAD}", "concat", "unknown layer `concat`"),
        (f"input {{ relu }}, {HEAD}", "input", "incomplete `input`"),
        ("dense(5)", "m", "outputs 5 values, not one for each of the 3 classes"),
        ("conv(3, 1)", "m", "outputs 64x3 values"),
        ("", "m", "outputs 64x1 values"),
        (f"exit e {{ relu }}, {HEAD}", "exit e { relu }", "exit `e` outputs"),
        (f"residual {{ exit e {{ }} }}, {HEAD}", "exit e { }", "inside a residual"),
        (f"on cloud {{ }}, on edge {{ }}, {HEAD}", "on edge { }", "`edge` cannot follow `cloud`"),
        (f"dense(100K), dense(100K), {HEAD}", "dense(100K)", "at most 250,000,000"),
        (f"conv(1M, 1), {HEAD}", "conv(1M, 1)", "at most 50,000,000"),
        (f"conv(8 | 16, 3..5), {HEAD}", "8 | 16", "search space"),
    ],
)
def test_invalid_layer_yields_one_located_diagnostic(tmp_path, layers, marked_text, expected_text):
    block = "block shrink(n) { maxpool(n) }"
    [(underlined_text, message, _)] = collect_diagnostics(elaborate_layers, tmp_path, layers, block)
    assert underlined_text == marked_text
    assert expected_text in message


def test_checking_continues_after_invalid_layer(tmp_path):
    diagnostics = collect_diagnostics(
        elaborate_layers, tmp_path, f"maxpool(70), maxpool(2), maxpool(40), {HEAD}"
    )
    assert [marked_text for marked_text, *_ in diagnostics] == ["maxpool(70)", "maxpool(40)"]


def generate_nested_blocks(count, body):
    return "\n".join(
        f"block b{level + 1}(x) {{ {body.format(n=level)} }}" for level in range(count)
    )


@pytest.mark.parametrize(
    ("blocks", "expected_text"),
    [
        (
            "block b40(x) { repeat 1000 { repeat 1000 { repeat 1000 { } } } }",
            "limit of 2,000 layers",
        ),
        ("block b40(x) { repeat 50 { repeat 50 { relu } } }", "limit of 2,000 layers"),
        (generate_nested_blocks(40, "b{n}(x), b{n}(x)"), "limit of 2,000 layers"),
        (generate_nested_blocks(40, "b{n}(x * x)"), "out of range"),
        (generate_nested_blocks(40, "b{n}([x, x])"), "cannot contain a list"),
        (generate_nested_blocks(40, "(((b{n}(x))))"), "depth exceeds the limit of 64"),
    ],
    ids=["empty repeats", "repeats", "doubling", "squaring", "nesting values", "nesting blocks"],
)
def test_excessive_expansion_is_rejected(tmp_path, blocks, expected_text):
    blocks += "\nblock b0(x) { skip }"
    assert (
        expected_text
        in collect_diagnostics(elaborate_layers, tmp_path, f"b40(3), {HEAD}", blocks)[0][1]
    )
