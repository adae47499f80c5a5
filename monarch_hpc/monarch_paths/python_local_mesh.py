import sys
from types import ModuleType

from monarch_hpc.tensor.starting import python_local_mesh

__all__ = ["python_local_mesh"]

# Importing this module hides the package's function of the same name, so the module is callable too.
sys.modules[__name__].__class__ = type("Module", (ModuleType,), {"__call__": staticmethod(python_local_mesh)})
