"""Starting ranks on this machine, watching them, and starting them again after a fault.

`spawn` and `distctx run` have one `Supervisor`, and differ in how a rank's process begins.

Most of a cold start goes to importing torch, so the parent of `distctx run` does that once, and
forks. It runs none of the user's code and touches no device, so each fork is as good as a fresh
process. The caller of `spawn` may be a notebook that has started CUDA, so its ranks are new
interpreters.
"""
