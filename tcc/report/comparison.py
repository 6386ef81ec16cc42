"""Formats a comparison of two builds, for the terminal and for `tcc compare --report`."""

from tcc.compiler.evaluation.comparison import MIN_CLUSTER_FILES, Comparison
from tcc.compiler.evaluation.paired import SIGNIFICANCE_LEVEL, Difference
from tcc.report.formatting import format_points, format_rate
from tcc.report.metrics import format_metric, format_metric_title
from tcc.report.tables import TextTable


def render_comparison(comparison: Comparison) -> str:
    from tcc.report.page import render_page  # the terminal needs no Jinja

    return render_page(
        "comparison.html",
        comparison=comparison,
        result=describe_result(comparison),
        method=describe_method(comparison),
        difference_table=tabulate_differences(comparison),
        class_table=tabulate_class_changes(comparison),
        cost_table=tabulate_costs(comparison),
    )


def tabulate_differences(comparison: Comparison) -> TextTable:
    rows = [
        (
            name,
            f"{item.first:.1%}",
            f"{item.second:.1%}",
            format_points(item.value),
            _format_range(item),
        )
        for name, item in (("accuracy", comparison.accuracy), ("macro-F1", comparison.macro_f1))
    ]
    rates = comparison.first.rejected, comparison.second.rejected
    if any(rate and rate.value for rate in rates):
        rows.append(("rejected", format_rate(rates[0]), format_rate(rates[1]), "", ""))
    headers = f"on {comparison.rows:,} rows", "first", "second", "points", "95% interval"
    return TextTable(headers, rows)


def tabulate_class_changes(comparison: Comparison) -> TextTable:
    rows = [
        (
            change.name,
            f"{change.rows:,}",
            f"{change.first_f1:.1%}",
            f"{change.second_f1:.1%}",
            format_points(change.second_f1 - change.first_f1),
            f"{change.only_second:,}",
            f"{change.only_first:,}",
        )
        for change in comparison.classes
    ]
    return TextTable(("class", "rows", "first F1", "second F1", "points", "gained", "lost"), rows)


def tabulate_costs(comparison: Comparison) -> TextTable:
    rows, costs = [], (comparison.first.costs, comparison.second.costs)
    for key in costs[0] | costs[1]:
        first, second = (side.get(key) for side in costs)
        ratio = f"{second / first:.2f}x" if first and second else "-"
        cells = format_metric(key, first), format_metric(key, second), ratio
        rows.append((format_metric_title(key), *cells))
    return TextTable(("cost", "first", "second", "ratio"), rows)


def describe_method(comparison: Comparison) -> str:
    test, file_count = comparison.mcnemar, comparison.file_count
    p_value = "< 0.001" if test.p_value < 0.001 else f"= {test.p_value:.3f}"
    text = (
        f"Of {comparison.distinct_rows:,} distinct rows, only the first is correct on "
        f"{test.only_first:,}, and only the second on {test.only_second:,} (exact McNemar test, "
        f"p {p_value}). "
    )
    if any(
        build.rejected and build.rejected.value for build in (comparison.first, comparison.second)
    ):
        text += "A rejected event counts as its predicted class. "
    if file_count >= MIN_CLUSTER_FILES:
        return f"{text}The intervals include the variation between the {file_count:,} files."
    return (
        f"{text}With fewer than {MIN_CLUSTER_FILES} files, the intervals assume independent "
        "distinct rows, so they are too narrow if rows share a host or a period."
    )


def describe_result(comparison: Comparison) -> str:
    accuracy, macro_f1 = comparison.accuracy, comparison.macro_f1
    if side := comparison.more_accurate:
        text = f"The {side} build is more accurate, by {100 * abs(accuracy.value):.2f} points."
    else:
        text = (
            "The accuracies are not distinguishable on this data: the difference may be "
            f"{_format_range(accuracy)} points."
        )
        if comparison.mcnemar.p_value < SIGNIFICANCE_LEVEL and not accuracy.excludes_zero:
            text += " The p-value is small, but it treats correlated rows as independent."
    if not macro_f1.excludes_zero:
        return f"{text} The macro-F1 scores are not distinguishable."
    return f"{text} The {'second' if macro_f1.value > 0 else 'first'} has the higher macro-F1."


def _format_range(difference: Difference) -> str:
    return f"{format_points(difference.low)} to {format_points(difference.high)}"
