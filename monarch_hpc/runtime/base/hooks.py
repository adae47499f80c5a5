"""The only places where a lower layer calls a higher one. The API forces each, and each loads on first use."""

from __future__ import annotations

import enum
import importlib
from typing import Any


class Hook(enum.Enum):
    """Each value is `module:attribute` within the package, or a whole module."""

    START_CONTROLLER = "runtime.controller.controller:start"  # Any first use of the API may be the one to do that.
    FAULT_HOOK = "actor:unhandled_fault_hook"  # Users assign to it.
    ACTOR_API = "actor:"  # Fork servers import it for their procs.
    MESH_OF_GROUP = "actor.procs.proc_mesh:mesh_of"
    DEBUG_SESSION = "debugger.session:"
    DEBUG_CONTROLLER = "debugger.controller:debug_controller"
    REGISTER_CONTROLLER = "observe.listing:register_quietly"
    HTML_TABLE = "observe.tables:html"
    LOGGING_OPTION = "observe.log_options:apply"
    SYNC_WORKSPACE = "workspace.sync:start"
    TENSOR_ENGINE = "tensor.actors:"

    @property
    def module(self) -> str:
        return f"monarch_hpc.{self.value.partition(':')[0]}"

    def load(self) -> Any:
        module, attribute = importlib.import_module(self.module), self.value.partition(":")[2]
        return getattr(module, attribute) if attribute else module
