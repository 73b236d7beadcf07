"""Speed, memory and time to failure, beside peers in the same run. See docs/benchmarks.md."""
