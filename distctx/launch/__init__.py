"""Reading a process's rank and world size from the environment. Nothing here imports torch."""
