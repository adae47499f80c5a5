"""Code sync: a `Workspace` names folders, and `sync` mirrors them on a mesh's hosts.

The sender lists its files (`manifest`). Each host's `mirror` says which it lacks, and takes them. Then procs find the
copies on their import path, and `reloading` brings changed modules up to date.
"""

from monarch_hpc.workspace.description import CondaEnvironment, Workspace

__all__ = ["CondaEnvironment", "Workspace"]
