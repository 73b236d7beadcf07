"""Reading a process's place in its job from the environment. Nothing here imports torch."""
