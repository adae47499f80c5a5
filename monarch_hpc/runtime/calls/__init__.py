"""Making calls and owning meshes: numbering and credit, pending answers, channels and supervision."""
