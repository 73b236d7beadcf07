"""Random histories of a directory of checkpoints, many more than the tests play."""

import collections
import secrets
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests import jobs, s3
from tests.checkpoint import histories

ON_DISK, ON_S3 = range(1970), range(1970, 2000)
SHOWN = ("save", "restore", "roll back", "fresh", "superseded", "stall", "kill", "error")


def events(root, seeds, environment):
    """A history that goes wrong ends the run, with its seed and its events."""

    def play():
        return sum((histories.play(f"{root}/{s}", s) for s in seeds), collections.Counter())

    return jobs.values(jobs.outcomes_of(play, [{}], environment, deadline=3600))[0]


def row(storage, root, seeds, environment):
    with ThreadPoolExecutor(2) as pool:
        halves = pool.map(lambda first: events(root, seeds[first::2], environment), (0, 1))
        counts = sum(halves, collections.Counter())
    return {"storage": storage, "histories": len(seeds), **{key: counts[key] for key in SHOWN}}


def run():
    with tempfile.TemporaryDirectory() as folder, s3.server() as server:
        bucket = server.make_bucket(f"histories-{secrets.token_hex(4)}")
        return [row("disk", folder, ON_DISK, {}), row("S3", bucket, ON_S3, server.environment)]
