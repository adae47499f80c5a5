"""The pool's decisions about hosts. Like the dealer, these have no clock, thread or socket."""
