"""What runs inside the job, on its nodes."""
