"""Collectives: one checked exchange, and the operations built on it."""
