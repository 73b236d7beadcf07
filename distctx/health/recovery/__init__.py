"""Interrupt a rank whose job has failed, and abort the collectives that block it."""
