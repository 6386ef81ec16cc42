"""The agent's main loop: passes each batch to its build, and applies new thresholds and builds."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from threading import Thread

from tcc.runtime.agent.deployment import Deployment
from tcc.runtime.agent.events import EventBatch
from tcc.runtime.agent.manifest_watcher import ManifestWatcher, TunedManifest
from tcc.runtime.agent.outputs import AgentOutputs
from tcc.runtime.agent.source import EventReader
from tcc.runtime.agent.upgrade import PendingUpgrade
from tcc.runtime.errors import TccError

log = logging.getLogger(__name__)


class Agent:
    def __init__(
        self,
        watcher: ManifestWatcher,
        source: EventReader,
        deployment: Deployment,
        outputs: AgentOutputs,
        load_deployment: Callable[[TunedManifest], Deployment],
    ) -> None:
        self.deployment, self.outputs = deployment, outputs
        self.reload_count = self.upgrade_count = 0
        self._watcher, self._source, self._load_deployment = watcher, source, load_deployment
        self._upgrade: PendingUpgrade | None = None
        self._replaced: list[Deployment] = []  # the reader may still have events for them
        self._draining: dict[Deployment, Thread] = {}  # they only await their workers' verdicts

    def run(self, batches: Iterable[EventBatch | None]) -> None:
        """Classify `batches`. On an input error, wait for pending verdicts and then re-raise."""
        failure = None
        try:
            self._process_batches(batches)
        except BaseException as error:
            failure = None if isinstance(error, TccError | OSError) else error
            raise
        finally:
            self._cancel_upgrade()
            for deployment in *self._replaced, self.deployment:
                deployment.close(failure)
            for thread in () if failure else self._draining.values():
                thread.join()

    def begin_shutdown(self) -> None:
        """Limit the wait for pending verdicts. Signal-safe."""
        for deployment in *self._draining, *self._replaced, self.deployment:
            deployment.begin_shutdown()

    def _process_batches(self, batches: Iterable[EventBatch | None]) -> None:
        for events in batches:
            if manifest := self._watcher.read_if_changed():
                self._apply_manifest(manifest)
            self.outputs.run_timers()
            if events:
                self._find_deployment(events).classify_events(events)
            if self._upgrade and (deployment := self._upgrade.take_if_ready(self.deployment)):
                self._switch_deployment(deployment)

    def _find_deployment(self, events: EventBatch) -> Deployment:
        """Return the deployment whose features encoded `events`, and drain the older ones."""
        while self._replaced and events.features is not self._replaced[0].artifact.features:
            self._drain_deployment(self._replaced.pop(0))
        return self._replaced[0] if self._replaced else self.deployment

    def _apply_manifest(self, manifest: TunedManifest) -> None:
        self._cancel_upgrade()
        running, description = self.deployment.manifest, f"build {manifest.build_id}"
        if manifest.identity == running.identity:
            self._reload_thresholds(manifest)
        elif self.deployment.board:
            log.warning(f"cannot upgrade to {description}: flash its firmware.bin, and restart")
        elif not self._source.is_stream:
            log.warning(f"{description} is not used, so that one build classifies the whole file")
        else:
            load_deployment = partial(self._start_deployment, manifest)
            self._upgrade = PendingUpgrade(manifest.build_id, load_deployment)

    def _reload_thresholds(self, manifest: TunedManifest) -> None:
        running = self.deployment.manifest
        compiled_count = len(running.tiers[0].exits) if self.deployment.board else 0
        if manifest.thresholds[:compiled_count] != running.thresholds[:compiled_count]:
            log.warning(
                "cannot reload the thresholds, so they are unchanged: the board has the old "
                "thresholds. Flash firmware.bin, and restart this agent"
            )
        elif manifest.tuning != running.tuning:
            self.deployment.apply_thresholds(manifest)
            self.reload_count += 1
            log.info(f"reloaded the thresholds from {self._watcher.path}")

    def _start_deployment(self, manifest: TunedManifest) -> Deployment:
        deployment = self._load_deployment(manifest)
        deployment.start_offloading(self._source.is_live)
        return deployment

    def _switch_deployment(self, deployment: Deployment) -> None:
        self._upgrade, build_id = None, deployment.manifest.build_id
        try:
            self._source.switch_build(deployment.artifact.features, deployment.library)
        except TccError as error:
            log.warning(f"cannot upgrade to build {build_id}: {error}")
            self._drain_deployment(deployment)
            return
        log.info(f"upgraded from build {self.deployment.manifest.build_id} to {build_id}")
        self._replaced.append(self.deployment)
        self.deployment = deployment
        self.upgrade_count += 1

    def _drain_deployment(self, deployment: Deployment) -> None:
        thread = Thread(target=deployment.close, name="drain", daemon=True)
        thread.start()
        draining = {item: other for item, other in self._draining.items() if other.is_alive()}
        self._draining = draining | {deployment: thread}

    def _cancel_upgrade(self) -> None:
        if self._upgrade:
            self._upgrade.cancel()
        self._upgrade = None
