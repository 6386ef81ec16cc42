from tcc.compiler.analysis.cost import Usage
from tcc.compiler.analysis.outline import describe_layers
from tcc.compiler.elaborate.expand import elaborate_model
from tcc.report.network import NetworkDiagram
from tests.specs import DATA, HEAD, load_spec_text


def create_diagram(directory, layers):
    spec = load_spec_text(directory, f"{DATA}model m {{ {layers} }}")
    return NetworkDiagram.from_layers(describe_layers(elaborate_model(spec, 32, ("a", "b"))))


def test_row_sums_merged_layers_and_softmax_is_last(tmp_path):
    usages = {"conv_1": Usage(5, 7, 9), "batchnorm_1": Usage(1, 1, 1), "softmax1": Usage(2)}
    rows = create_diagram(tmp_path, f"conv(4, 3, 2), batchnorm, relu, {HEAD}").compute_rows(usages)
    conv = rows[1]
    assert conv.group.ops == "conv 3, stride 2 · batchnorm · relu"
    assert (conv.usage, conv.params, conv.macs) == (Usage(6, 8, 9), 16 + 16, 16 * 4 * 3)
    assert rows[-1].name == "softmax1"
    assert [row.name for row in rows if row.usage] == ["conv_1", "softmax1"]


def test_residual_uses_second_lane_until_add(tmp_path):
    rows = create_diagram(tmp_path, f"conv(4, 3), residual {{ conv(4, 3) }}, {HEAD}").compute_rows(
        {}
    )
    lanes = [
        (row.edges.lane, sorted(row.edges.input_lanes), row.edges.passing_lanes) for row in rows
    ]
    assert lanes[1:5] == [(0, [0], []), (1, [0], [0]), (0, [0, 1], []), (0, [0], [])]


def test_concat_branches_have_separate_lines(tmp_path):
    inner_concat = "concat { (conv(4, 3), relu, global_maxpool), crop(6) }"
    diagram = create_diagram(
        tmp_path, f"concat {{ (embed(4), {inner_concat}), maxpool(2) }}, dense(classes)"
    )
    [path] = diagram.compute_paths()
    assert [
        (line.depth, line.join and line.join.name, [group.name for group in line.groups])
        for line in diagram.split_lines(path.groups)
    ] == [
        (0, None, ["input"]),
        (1, "concat_2", ["embed_1"]),
        (2, "concat_1", ["conv_1", "global_maxpool_1"]),
        (2, "concat_1", ["crop_1"]),
        (1, "concat_2", ["concat_1"]),
        (1, "concat_2", ["maxpool_1"]),
        (0, None, ["concat_2", "dense_1"]),
    ]


def test_exit_branches_from_trunk_of_same_tier(tmp_path):
    layers = f"conv(4, 3), exit early {{ {HEAD} }}, maxpool(2), on cloud {{ dense(classes) }}"
    paths = create_diagram(tmp_path, layers).compute_paths()
    assert [
        (path.tier, path.fork and path.fork.name, [group.name for group in path.groups])
        for path in paths
    ] == [
        ("device", None, ["input", "conv_1", "maxpool_1"]),
        ("device", "conv_1", ["global_avgpool_1", "dense_1"]),
        ("cloud", None, ["dense_2"]),
    ]
