"""The reports' Jinja environment, which escapes all user-defined text."""

import re
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from tcc.dsl.units import Dimension
from tcc.report import curves, network, resources, scores
from tcc.report.formatting import format_area, format_nonbreaking, format_percent

# Control characters, surrogates from undecodable file names, and bidirectional overrides.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
_BACKTICKS = re.compile("`(.+?)`")  # how messages shared with the terminal mark code


def render_page(template_name: str, **context: object) -> str:
    page = _create_environment().get_template(template_name).render(context)
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], page)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tcc.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "create_diagram": network.NetworkDiagram.from_layers,
        "create_budget_gauges": resources.create_budget_gauges,
        "compute_memory_regions": resources.compute_memory_regions,
        "plot_arenas": resources.plot_arenas,
        "create_interval_axis": scores.create_interval_axis,
        "plot_confusion": scores.ConfusionPlot,
        "plot_curves": curves.plot_curves,
        "plot_model_curves": curves.plot_model_curves,
        "plot_training": scores.plot_training,
    }
    environment.filters |= {
        "number": "{:,}".format,
        "area": format_area,
        "percent": format_percent,
        "row_count": lambda counts: counts.train + counts.validation + counts.test,
        "css_percent": lambda fraction: f"{round(100 * min(fraction, 1), 2):g}%",
        "unit": lambda value, dimension: format_nonbreaking(value, Dimension[dimension.upper()]),
        "inline_code": lambda text: Markup(_BACKTICKS.sub(r"<code>\1</code>", str(escape(text)))),
        "headings": re.compile(r'<h2 id="(\w+)">(.+?)</h2>').findall,
    }
    return environment
