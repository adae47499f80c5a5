"""Messages and the rules for their order and delivery. There is no socket, thread or clock here."""
