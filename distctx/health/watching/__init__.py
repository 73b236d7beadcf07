"""The watchdog thread, its connections to other watchdogs, and what it observes."""
