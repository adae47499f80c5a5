"""What makes a process a proc: its main function, its GPU, and its answers to the controller and to inspection."""
