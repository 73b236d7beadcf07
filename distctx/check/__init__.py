"""`distctx check`: running an unchanged script several times, and comparing the runs.

| Module | Job |
| --- | --- |
| `checks` | Decides which runs each check needs, and gives its verdict. |
| `differences` | Finds where two runs begin to differ, and why. It starts no run. |
| `runs` | Starts the ranks of one run, each time in an empty directory. |
| `records` | Defines what a run is told to do, and what it reports. |
| `recorder`, `feeding`, `noise` | Run inside a rank, and fill in its record. |
"""
