"""What programs use beside tensors: meshes, streams, remote functions, opaque values and gradients."""
