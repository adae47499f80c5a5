"""`actor.config`, Monarch's spelling of a setting that `configure` takes too."""

from monarch_hpc import config as settings


class _ActorConfig:
    __slots__ = ()

    @property
    def prefix_python_logs_with_actor(self) -> bool:
        return settings.current["prefix_python_logs_with_actor"]

    @prefix_python_logs_with_actor.setter
    def prefix_python_logs_with_actor(self, value: bool) -> None:
        settings.configure(prefix_python_logs_with_actor=value)


config = _ActorConfig()
