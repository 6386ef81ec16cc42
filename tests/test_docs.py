import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import attrs
import pytest

from tcc.cli import COMMANDS, main
from tcc.dsl.annotations import get_field_types, get_union_members
from tcc.dsl.files import list_shipped_specs
from tcc.dsl.layers import LAYERS
from tcc.dsl.settings import SECTIONS
from tcc.dsl.units import SCALES
from tests.specs import write_spec

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LANGUAGE = (ROOT / "docs/language.md").read_text(encoding="utf-8")
EXAMPLES = {
    f"{page.stem}-{number}": text
    for page in PAGES
    for number, text in enumerate(re.findall(r"```tcspec\n(.*?)```", page.read_text("utf-8"), re.S))
}


def find_code_words(text):
    return {word for code in re.findall("`(.+?)`", text) for word in re.findall(r"[\w/%-]+", code)}


def iterate_value_words(annotation):
    """Yield every name that a spec can use in a value of type `annotation`."""
    for member_type in get_union_members(annotation):
        if get_origin(member_type) is Literal:
            yield from get_args(member_type)
        elif get_origin(member_type) is tuple:
            yield from iterate_value_words(get_args(member_type)[0])
        elif isinstance(member_type, type) and attrs.has(member_type):
            yield member_type.__name__.lower()
            yield from iterate_setting_words(member_type)


def iterate_setting_words(settings_class):
    for name, annotation in get_field_types(settings_class).items():
        if "derived" not in attrs.fields_dict(settings_class)[name].metadata:
            yield name
            yield from iterate_value_words(annotation)


@pytest.mark.parametrize("name", EXAMPLES)
def test_spec_example_passes_check(tmp_path, name):
    captures = (ROOT / "examples/captures").as_posix()
    text = EXAMPLES[name].replace('"captures"', f'"{captures}"')
    assert main(["check", str(write_spec(tmp_path, text))]) == 0


@pytest.mark.parametrize("section_name", SECTIONS)
def test_settings_are_documented_under_their_section(section_name):
    [section_text] = [
        text for text in LANGUAGE.split("\n### ") if f"`{section_name}`" in text.partition("\n")[0]
    ]
    assert (
        set(iterate_setting_words(SECTIONS[section_name]))
        - {"name"}
        - find_code_words(section_text)
        == set()
    )


@pytest.mark.parametrize("name", LAYERS)
def test_layer_is_documented_with_arguments(name):
    arguments = ".*, ".join(get_field_types(LAYERS[name]))
    assert re.search(rf"`{name}\({arguments}.*\)`" if arguments else f"`{name}`", LANGUAGE)


def test_units_and_shipped_specs_are_documented():
    units = {unit for scale in SCALES.values() for unit in scale} - {"", "%"}
    assert {*units, *list_shipped_specs()} - find_code_words(LANGUAGE) == set()


def test_readme_lists_commands_and_pages():
    readme = PAGES[0].read_text(encoding="utf-8")
    expected = [
        *(f"`tcc {name}" for name in COMMANDS),
        *(f"(docs/{page.name})" for page in PAGES[1:]),
    ]
    assert [text for text in expected if text not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
