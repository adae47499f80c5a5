"""What the controller's side and the workers both use."""
