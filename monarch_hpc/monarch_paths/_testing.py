from monarch_hpc.tensor.starting import mock_mesh

__all__ = ["mock_mesh"]
