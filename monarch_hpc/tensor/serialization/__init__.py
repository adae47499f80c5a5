"""Whole values between the script and the ranks: checkpoints, pickles and the batches of a DataLoader."""
