import json
import re
from pathlib import Path
from typing import get_args

import pytest

from tcc.dsl import parser
from tcc.dsl.annotations import get_literal_values
from tcc.dsl.expressions import LITERAL_NAMES
from tcc.dsl.layers import LAYERS, Tier
from tcc.dsl.scopes import BUILTIN_VARIABLES
from tcc.dsl.settings import SECTIONS
from tcc.dsl.syntax_errors import LAYER_KEYWORDS
from tcc.dsl.units import UNITS

EXTENSION = Path(__file__).parents[2] / "editors/vscode"
[GRAMMAR] = json.loads((EXTENSION / "package.json").read_text("utf-8"))["contributes"]["grammars"]
RULES = json.loads((EXTENSION / GRAMMAR["path"]).read_text("utf-8"))["repository"]
KEYWORDS = re.findall(r'"([a-z]{2,})"', Path(parser.__file__).with_name("grammar.lark").read_text())


@pytest.mark.parametrize(
    ("rules", "expected_names"),
    [
        (["definition", "section", "keyword"], [*KEYWORDS, *LAYER_KEYWORDS, *SECTIONS]),
        (["layer"], LAYERS),
        (["tier"], get_args(Tier)),
        (["variable"], BUILTIN_VARIABLES),
        (["constant"], [*LITERAL_NAMES, *get_literal_values(bool | None)]),
        (["number"], filter(None, UNITS)),
    ],
)
def test_textmate_grammar_lists_language_keywords(rules, expected_names):
    patterns = " ".join(RULES[rule]["match"] for rule in rules)
    alternations = re.findall(r"\(([\w/%]+(?:\|[\w/%]+)+)\)", patterns)
    assert set("|".join(alternations).split("|")) == set(expected_names)
