"""The state that a rank's own thread writes and its watchdog reads."""
