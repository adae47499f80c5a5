"""The engine's exceptions."""

from __future__ import annotations

from traceback import FrameSummary, format_list


class RemoteException(Exception):
    """An op or a remote function raised on a worker. What depends on it has failed, and all else is usable."""

    def __init__(self, rank: int, worker_error_string: str, controller_frames: list[FrameSummary]) -> None:
        super().__init__(rank, worker_error_string, controller_frames)
        self.rank, self.worker_error_string, self.controller_frames = rank, worker_error_string, controller_frames

    def __str__(self) -> str:
        return (
            f"A remote function has failed asynchronously on rank {self.rank}.\n"
            f"The controller issued it here (most recent call last):\n{''.join(format_list(self.controller_frames))}"
            f"On the worker:\n{self.worker_error_string}"
        )


class DeviceException(Exception):
    """A worker's proc is gone. Meshes without that rank keep working."""

    def __init__(self, exception: Exception, frames: list[FrameSummary], source_actor_id: str, message: str) -> None:
        super().__init__(exception, frames, source_actor_id, message)
        self.exception, self.frames, self.source_actor_id, self.message = exception, frames, source_actor_id, message

    def __str__(self) -> str:
        return self.message
