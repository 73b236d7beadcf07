"""Kills and outages during saves, many more than the tests run."""

from tests import s3
from tests.checkpoint.kills import killing, outages


def run():
    with s3.server() as server:
        return [killing(None, 100), killing(server, 100), outages(server, 20)]
