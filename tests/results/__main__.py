"""Re-measures tcc and rewrites the tables of docs/results.md: `make results [ONLY=NAMES]`."""

import sys

from tests.results.page import PAGE, replace_table
from tests.results.sources import MissingInputError
from tests.results.tables import TABLES


def main(names):
    if unknown_names := [name for name in names if name not in TABLES]:
        sys.exit(f"unknown table {unknown_names[0]!r}: choose from {', '.join(TABLES)}")
    skip_messages = []
    for name in names or TABLES:
        print(f"== {name}", file=sys.stderr)
        try:
            replace_table(PAGE, name, TABLES[name]())
        except MissingInputError as error:
            skip_messages.append(f"{name} was not updated: {error}")
    sys.exit("\n".join(skip_messages) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
