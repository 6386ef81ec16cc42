"""The targets and ready-made specs that ship with tcc."""

from pathlib import Path

SPECS_DIRECTORY = Path(__file__).parent
