"""The starter project and its sample captures."""

from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parent
