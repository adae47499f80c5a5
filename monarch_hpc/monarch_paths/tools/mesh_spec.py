from monarch_hpc.launch.store.specs import (
    MeshSpec,
    ServerSpec,
    mesh_spec_from_metadata,
    mesh_spec_from_str,
    tag_as_metadata,
)

__all__ = ["MeshSpec", "ServerSpec", "mesh_spec_from_metadata", "mesh_spec_from_str", "tag_as_metadata"]
