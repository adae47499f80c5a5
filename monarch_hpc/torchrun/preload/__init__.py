"""Which libraries a rank may find already imported, as read from its script."""
