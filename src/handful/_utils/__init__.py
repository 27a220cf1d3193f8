"""Safe writes, threads, hardware and progress."""
