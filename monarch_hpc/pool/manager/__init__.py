"""The pool's own thread, which carries out the dealer's decisions on hosts."""
