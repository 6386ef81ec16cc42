"""Loads a new build in the background, while the running one keeps classifying."""

import logging
from collections.abc import Callable
from threading import Event, Thread

from tcc.runtime.agent.deployment import Deployment

RETRY_SECONDS = 1.0  # the build's other files may still be arriving
WORKER_NOTICE_SECONDS = 3.0  # workers send a heartbeat every second

log = logging.getLogger(__name__)


class PendingUpgrade:
    """Loads a deployment on a thread, retrying until it succeeds or is cancelled."""

    def __init__(self, build_id: str, load_deployment: Callable[[], Deployment]) -> None:
        self._build_id, self._load_deployment = build_id, load_deployment
        self._deployment: Deployment | None = None
        self._is_finished, self._is_accepted = Event(), False
        Thread(target=self._run_thread, name="upgrade", daemon=True).start()

    def take_if_ready(self, running: Deployment) -> Deployment | None:
        """Return the deployment once it has workers, or `running` has none either."""
        deployment = self._deployment
        if deployment is None or (running.has_workers and not deployment.has_workers):
            return None
        self._is_accepted = True
        self._is_finished.set()
        return deployment

    def cancel(self) -> None:
        self._is_finished.set()

    def _run_thread(self) -> None:
        if not (deployment := self._load_until_finished()):
            return
        self._deployment = deployment
        if not self._is_finished.wait(WORKER_NOTICE_SECONDS) and not deployment.has_workers:
            log.warning(f"the upgrade to build {self._build_id} is waiting for its workers")
        self._is_finished.wait()
        if not self._is_accepted:
            deployment.close()

    def _load_until_finished(self) -> Deployment | None:
        last_message = None
        while not self._is_finished.is_set():
            try:
                return self._load_deployment()
            except Exception as error:  # no fault of a new build may stop the running one
                if str(error) != last_message:
                    log.warning(f"cannot upgrade to build {self._build_id} yet: {error}")
                last_message = str(error)
            self._is_finished.wait(RETRY_SECONDS)
        return None
