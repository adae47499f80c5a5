"""`hydra/launcher=monarch`. Hydra looks for plugins only in this package, and every Hydra program imports them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


@dataclass
class MonarchLauncherConf:
    _target_: str = "hydra_plugins.monarch_launcher.MonarchLauncher"
    # As in `Pool`.
    max_workers: int | None = None
    scheduler: str | None = None
    server: str | None = None
    cfg: dict[str, Any] = field(default_factory=dict)
    min_hosts: int | None = None
    max_hosts: int | None = None
    idle_timeout: Any = None
    max_tasks_per_child: int | None = None
    # As in `Pool.options`. Each run has its own.
    cpus: float | None = None
    gpus: float | None = None
    mem: Any = None
    time: Any = None
    ranks: int | None = None
    retries: int | None = None
    signal: str | None = None


class MonarchLauncher(Launcher):
    def __init__(self, **settings: Any) -> None:
        """It reads them from each run's config instead."""
        self._multirun: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._app = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from monarch_hpc.pool.adapters.for_hydra import Multirun

        self._multirun = self._multirun or Multirun(*self._app)
        return self._multirun.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store(group="hydra/launcher", name="monarch", node=MonarchLauncherConf, provider="monarch-hpc")
