"""Common series of ops as one command each, which the script issues in a fraction of the time. Results are the same."""
