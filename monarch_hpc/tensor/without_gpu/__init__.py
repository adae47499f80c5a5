"""What a script that has no GPU needs to use the workers'. Its side of a CUDA tensor is on the meta device."""
