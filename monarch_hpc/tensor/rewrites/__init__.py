"""Our versions of the functions and methods of torch that would go wrong op by op."""
