"""`monarch map`: one command for each number, line or row."""
