"""The data-free `Tensor`, and the other ways than ops to make, move and read one."""
