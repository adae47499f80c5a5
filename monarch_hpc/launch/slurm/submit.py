"""Submitting a batch script through submitit. That is slow to import, and no other module imports it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import submitit
from submitit.core.utils import FailedSubmissionError

from monarch_hpc.components.jobspec import JobSpec
from monarch_hpc.errors import UsageError
from monarch_hpc.launch.slurm import sbatch
from monarch_hpc.runtime.base import inheritance

_WHOLE_MEMORY = "\n#SBATCH --mem=0\n"
# submitit would print the errors that we report. To change stderr or the environment here would affect other threads.
_QUIETLY = f'{inheritance.STARTED_WITH}=$(<"$0/checksums") "$@" 2>"$0/errors"; true'


def _outer_variables() -> list[str]:
    """Return the variables that would bring an outer job's settings into the new one."""
    names = {"MONARCH_SERVER", "MONARCH_CPUS", "MONARCH_INTERFACE", "MONARCH_PORTS", "MONARCH_LOG_DIR"}
    if "SLURM_JOB_ID" in os.environ:
        names |= {name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_"))}
        names |= {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"}
        names -= {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
    return sorted(names & set(os.environ))


class _ScriptExecutor(submitit.SlurmExecutor):
    """Submits our script as it is, where submitit would write its own."""

    def __init__(self, folder: str, variables: Mapping[str, str]) -> None:
        super().__init__(folder)
        self._variables = {**dict.fromkeys(_outer_variables(), ""), **variables}

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return command

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        words = sorted(f"{name}={value}" if value else f"-u{name}" for name, value in self._variables.items())
        return ["bash", "-c", _QUIETLY, str(self.folder), "env", *words, "sbatch", str(submission_file_path)]


def _submit(script: str, variables: Mapping[str, str]) -> str:
    # submitit expands %j and the like in its folder's path, so that cannot be the store.
    scratch = tempfile.TemporaryDirectory(prefix="monarch-", dir="/tmp" if "%" in tempfile.gettempdir() else None)
    with scratch as folder:
        Path(folder, "checksums").write_text(inheritance.checksums())  # Not on a command line, which others read.
        try:
            return _ScriptExecutor(folder, variables)._submit_command(script).job_id
        except FailedSubmissionError as error:
            raise FailedSubmissionError(Path(folder, "errors").read_text(errors="replace").strip() or error) from None


def submit(spec: JobSpec, script: str) -> tuple[str, str]:
    """Return the job's id, and the script as SLURM has taken it. A TorchX user may have edited `script`."""
    try:
        return _submit(script, sbatch.overruled_variables(spec)), script
    except FailedSubmissionError as error:
        if _WHOLE_MEMORY in script and "mem" not in {*spec.flags, *spec.options}:  # Some sites refuse any such request.
            return submit(spec, script.replace(_WHOLE_MEMORY, "\n"))
        lines = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
        raise UsageError(f"SLURM refused the job: {'; '.join(lines)}. --dryrun shows what was asked for.") from None
