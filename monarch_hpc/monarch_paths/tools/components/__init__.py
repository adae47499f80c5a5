"""Monarch's import path for TorchX components."""
