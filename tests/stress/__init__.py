"""Thousands of seeded cases, of which the suite runs the first few. `make stress` runs these."""
