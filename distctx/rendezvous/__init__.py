"""Finding the leader, meeting at the store, and working out nodes and devices."""
