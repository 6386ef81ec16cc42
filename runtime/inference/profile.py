"""Reads and writes profiles: exit latencies and power draws that replace estimates."""

import json
from math import inf
from pathlib import Path

from attrs import asdict, field, frozen
from cattrs import BaseValidationError, transform_error

from tcc.runtime.errors import TccError
from tcc.runtime.stored_names import create_converter

FORMAT_VERSION = 1
MAX_PROFILE_BYTES = 1 << 20


@frozen(kw_only=True)
class Profile:
    format_version: int
    seconds: dict[str, float] = field(factory=dict)  # to reach each exit from the one before
    power_watts: float | None = None
    radio_watts: float | None = None


def read_profile(path: Path) -> Profile:
    with path.open("rb") as file:
        data = file.read(MAX_PROFILE_BYTES)
    try:
        profile = create_converter(forbid_extra_keys=True).structure(json.loads(data), Profile)
    except BaseValidationError as error:
        raise TccError(f"{path} is not a profile: {transform_error(error)[0]}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TccError(f"{path} is not a profile: {error}") from None
    if (version := profile.format_version) != FORMAT_VERSION:
        raise TccError(f"{path} has format_version {version}, expected {FORMAT_VERSION}")
    values = {f"seconds[{name!r}]": value for name, value in profile.seconds.items()}
    values |= {"power_watts": profile.power_watts or 0, "radio_watts": profile.radio_watts or 0}
    if keys := [key for key, value in values.items() if not 0 <= value < inf]:
        raise TccError(f"{path}: {keys[0]} must be finite and >= 0, got {values[keys[0]]}")
    return profile


def format_profile(profile: Profile) -> str:
    return json.dumps(asdict(profile, filter=lambda _, value: value is not None), indent=2) + "\n"
