"""Runs each run of a Hydra multirun as a task. The plugin in `hydra_plugins` loads this only when it is chosen."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from omegaconf import DictConfig, OmegaConf, open_dict

from monarch_hpc import pool
from monarch_hpc.pool.options import NAMES

log = logging.getLogger(__name__)


def _run(context: Any, function: Any, config: DictConfig, singletons: Any) -> JobReturn:
    """A run that fails raises, so that it is retried. Each try has the same folder, and so finds its checkpoint."""
    setup_globals()
    Singleton.set_state(singletons)
    returned = run_job(
        hydra_context=context,
        task_function=function,
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
    )
    if returned.status != JobStatus.COMPLETED:
        raise returned._return_value
    return returned


def _failed(config: DictConfig, overrides: Sequence[str], error: BaseException) -> JobReturn:
    with open_dict(own := config.copy()):
        hydra = OmegaConf.create({"hydra": own.pop("hydra")})
    return JobReturn(list(filter_overrides(overrides)), own, hydra, status=JobStatus.FAILED, _return_value=error)


class Multirun:
    """One pool serves all the batches of a sweeper, and ends with the script."""

    def __init__(self, context: Any, function: Any, config: DictConfig) -> None:
        self._context, self._function, self._config = context, function, config
        launcher = config.hydra.launcher
        given = {key: launcher[key] for key in launcher if key not in (*NAMES, "_target_")}
        given["cfg"] = OmegaConf.to_container(launcher.cfg, resolve=True)
        self._pool = pool.Pool(**{key: value for key, value in given.items() if value is not None})

    def launch(self, job_overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        log.info(f"Launching {len(job_overrides)} jobs on a pool")
        runs = []
        for number, overrides in enumerate(job_overrides, first):
            log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
            config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
            with open_dict(config):
                config.hydra.job.id = config.hydra.job.num = number
            executor = self._pool.options(**{name: config.hydra.launcher[name] for name in NAMES})
            future = executor.submit(_run, self._context, self._function, config, Singleton.get_state())
            runs.append((future, config, overrides))
        returns = []
        for future, config, overrides in runs:
            if error := future.exception():
                returns.append(_failed(config, overrides, error))
            else:
                returns.append(ranks[0] if isinstance(ranks := future.result(), list) else ranks)
        return returns
