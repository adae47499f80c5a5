from monarch_hpc.components import host_mesh

__all__ = ["host_mesh"]
