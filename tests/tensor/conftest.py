from tensors.fixtures import engine, mesh, procs  # noqa: F401
