"""What a controller does with a server: it connects, runs commands, and hears of the job's end."""
