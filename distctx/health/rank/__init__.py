"""What a rank's own thread writes, and its watchdog reads."""
