"""The only places where a lower layer calls a higher one. The API forces each, and each loads on first use."""

from __future__ import annotations

import enum
import importlib
from typing import Any


class Hook(enum.Enum):
    """Each value is `module:attribute` within the package, or a whole module."""

    START_CONTROLLER = "runtime.controller.controller:start"  # Any first use of the API may be the one to do that.
    FAULT_HOOK = "actor:unhandled_fault_hook"  # Users assign to it.
    DEBUG_SESSION = "debugger.session:"
    DEBUG_CONTROLLER = "debugger.controller:debug_controller"
    REGISTER_CONTROLLER = "observe.listing:register_quietly"
    HTML_TABLE = "observe.tables:html"
    LOGGING_OPTION = "observe.log_options:apply"
    SYNC_WORKSPACE = "workspace.sync:start"
    TENSOR_ENGINE = "tensor.actors:"

    def load(self) -> Any:
        name, _, attribute = self.value.partition(":")
        module = importlib.import_module(f"monarch_hpc.{name}")
        return getattr(module, attribute) if attribute else module
