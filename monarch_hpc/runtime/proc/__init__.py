"""What makes a process a proc: its main function, its life in the job, and its GPU."""
