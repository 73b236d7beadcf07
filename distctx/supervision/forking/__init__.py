"""`distctx run`: a parent for each task, which forks the ranks, and again after a fault.

Most of a cold start goes to importing torch, so the parent does that once. It runs none of the
user's code and touches no device, and so each fork is as good as a fresh process.
"""
