"""How each random training program ends under each strategy, so that refusing too much fails.

`outcomes.txt` has a line for each seed, with a letter for each of `STRATEGIES`: `.` if the program
runs to its end, and else the position in `programs.REFUSALS` of the move that ends it. After a
change to the programs, run `python -m tests.training.outcomes SEED...` and read the difference.
"""

import gc
import string
import sys
import tempfile
from pathlib import Path

from tests import jobs, training
from tests.training import programs

STRATEGIES = ["ddp", "flat", "fsdp", 0, 1, 2, 3]
FILE = Path(__file__).with_suffix(".txt")
MOVES = {".": None, **dict(zip(string.ascii_lowercase, programs.REFUSALS, strict=False))}


def read():
    return {int(seed): letters for seed, letters in map(str.split, FILE.read_text().splitlines())}


def run(kind, seeds, folder, deadline):
    """By seed, the move whose refusal ends the program on two ranks, or None."""

    def rank(ctx):
        refusals = {}
        for seed in seeds:
            refusals[seed] = programs.run(ctx, kind, seed, folder)
            if len(refusals) == 10:
                gc.freeze()  # all is imported by now, and DeepSpeed collects at every start
        return refusals

    def main():
        return jobs.in_block(rank, backend=training.backend(kind))()

    leaders, followers = jobs.values(jobs.outcomes_of(main, 2, deadline=deadline))
    assert leaders == followers
    return leaders


def assert_as_pinned(kind, refusals):
    column = STRATEGIES.index(kind)
    assert refusals == {
        seed: MOVES[each[column]] for seed, each in read().items() if seed in refusals
    }
    assert None in refusals.values()


def pin(seeds):
    letters = {move: letter for letter, move in MOVES.items()}
    lines = dict.fromkeys(seeds, "")
    for kind in STRATEGIES:
        with tempfile.TemporaryDirectory() as folder:
            for seed, move in run(kind, seeds, Path(folder), 60 + 5 * len(seeds)).items():
                lines[seed] += letters[move]
    FILE.write_text("".join(f"{seed} {each}\n" for seed, each in sorted((read() | lines).items())))


if __name__ == "__main__":
    pin([int(seed) for seed in sys.argv[1:]])
