"""Actors: declaring them, and calling their endpoints."""
