"""The manual's whole scripts and the examples, none of which `distctx check` may report."""

import functools

import tokenizers

from tests import jobs, manual
from tests.check import check, results
from tests.export import models
from tests.gpu import cards

_TRAINS = (".step(", ".fit(", ".train()")
BLOCKS = [
    block
    for block in manual.BLOCKS
    if block.language == "python" and "DistributedContext.auto" in block.code
    if block.page != "check.md" and any(word in block.code for word in _TRAINS)
]
EXAMPLES = {
    "digits": [],
    "transformer": ["--tp", "1"],
    "finetune": ["text.txt", "--model", "base", "--block", "8"],
}
#: The pretend GPU has one card, which each rank must take for its own.
ON_A_CARD = """
import os
from tests.gpu import pretend
os.register_at_fork(after_in_child=lambda: pretend.install(uuid=str(os.getpid())))
"""


def assert_no_alarm(script, folder, on_a_card=False):
    """`script` is one of `BLOCKS` or `EXAMPLES`. Returns the result of each check."""
    server, options = jobs.library_server, ["--link", "base", "--link", "text.txt"]
    write = functools.partial(_write_inputs, folder)
    jobs.values(jobs.outcomes_of(write, [{}], server=server))
    if on_a_card:
        cards.pretended()
        (folder / "cards.py").write_text(ON_A_CARD)
        server, options = cards._pretend_server, [*options, "--preload", "cards"]
    if script in EXAMPLES:
        code, arguments = None, ["-m", f"distctx.examples.{script}", *EXAMPLES[script]]
    else:
        code, arguments = script.code, []
        options += ["-n", "4"] if script.page == "layouts.md" else []
    status, verdicts = check(folder, code, *options, arguments=arguments, server=server)
    assert status != 1, verdicts
    print(script, verdicts)
    return results(verdicts)


def _write_inputs(folder):
    models.build("llama").save_pretrained(folder / "base")
    models.write_tokenizer(folder / "base")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "base" / "tokenizer.json"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "base" / "tokenizer.json"))
    (folder / "text.txt").write_text(" ".join(str(n * n % 31) for n in range(1500)))
