"""The watchdog's thread: its network, and what it finds out about the ranks."""
