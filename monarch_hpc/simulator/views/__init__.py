"""A simulated step as text, as traces and as a picture."""
