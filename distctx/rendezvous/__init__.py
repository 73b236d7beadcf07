"""The rendezvous at which the ranks find each other, and the choice of nodes and devices."""
