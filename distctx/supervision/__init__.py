"""Starting ranks on this machine, watching them, and restarting them after a fault.

`spawn` and `distctx run` use the same `Supervisor`, and differ in how they start a rank's process.

Importing torch takes most of the time of a cold start. So `distctx run` imports it once, and then
forks the ranks. It runs none of the user's code and touches no device, so each fork is as good as a
fresh process. The caller of `spawn` may be a notebook that has already initialized CUDA, so its
ranks are new interpreters.
"""
