"""Which libraries a rank may find already imported, and the agent's handles to the preloaders that import them."""
