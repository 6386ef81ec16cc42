import pytest

from tests.results.page import PAGE, list_table_names, replace_table
from tests.results.tables import TABLES


def test_page_contains_each_table_once():
    assert sorted(list_table_names(PAGE)) == sorted(TABLES)


@pytest.mark.parametrize("old_table", ["| old |\n", ""])
def test_replace_table_changes_only_named_table(tmp_path, old_table):
    other_table = "<!-- table: other -->\n| kept |\n<!-- end -->\n"
    page = tmp_path / "results.md"
    page.write_text(f"Before\n\n<!-- table: mine -->\n{old_table}<!-- end -->\n\n{other_table}")
    replace_table(page, "mine", [["Model", "Cycles"], ["a\\1", 12]])
    table, _, rest = page.read_text().partition("\n\n`make results ONLY=mine`, on ")
    assert table == "Before\n\n<!-- table: mine -->\n| Model | Cycles |\n|---|--:|\n| a\\1 | 12 |"
    assert rest.endswith(f".\n<!-- end -->\n\n{other_table}")
