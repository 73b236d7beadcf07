"""`distctx check`: running an unchanged script several times, and comparing the runs.

| Module | Job |
| --- | --- |
| `checks` | Decides which runs each check needs, and gives its verdict. |
| `differences` | Finds where two runs part, and why. It starts nothing. |
| `runs` | Starts one run's ranks, each time in an empty directory. |
| `records` | What a run is told to do, and what it reports. |
| `recorder`, `feeding`, `noise`, `variables` | Run inside a rank, and fill its record. |
"""
