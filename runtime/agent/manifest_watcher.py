"""Watches a build's manifest, so that new thresholds and builds apply without a restart."""

import logging
from pathlib import Path

from attrs import asdict, frozen

from tcc.runtime.agent.statistics import CalibratedRate, CalibratedRates
from tcc.runtime.artifact.manifest import FEATURES_FILE, MANIFEST_FILE, Manifest, read_manifest
from tcc.runtime.errors import TccError

log = logging.getLogger(__name__)


@frozen(kw_only=True)
class TunedManifest(Manifest):
    outcome: CalibratedRates | None = None  # what a cascade's thresholds gave on held-out rows

    @property
    def identity(self) -> tuple[object, ...]:
        """The values that only a new build changes."""
        return self.build_id, self.classes, self.tiers, self.files.get(FEATURES_FILE)

    @property
    def tuning(self) -> tuple[object, ...]:
        """The values that `tcc tune` changes."""
        return self.thresholds, self.offload_minimum_thresholds, self.tracking, self.outcome

    def get_expected_rates(self) -> dict[str, CalibratedRate]:
        return asdict(self.outcome, recurse=False) if self.outcome else {}


class ManifestWatcher:
    def __init__(self, directory: Path) -> None:
        self.path, self._directory = directory / MANIFEST_FILE, directory
        self._signature: tuple[int, ...] | None = None

    def read_manifest(self) -> TunedManifest:
        self._signature = self._read_signature()
        return read_manifest(self._directory, TunedManifest, None)

    def read_if_changed(self) -> TunedManifest | None:
        """Return the manifest if its file has changed since the last read, and is valid."""
        if self._read_signature() == self._signature:
            return None
        try:
            return self.read_manifest()
        except (TccError, OSError) as error:
            log.warning(f"cannot reload the build, so it is unchanged: {error}")
            return None

    def _read_signature(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
