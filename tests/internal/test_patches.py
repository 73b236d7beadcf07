"""The record of changes to other people's objects."""

import copy

import torch
from torch.utils.data import dataloader

from distctx._internal.patches import Patches
from tests import jobs


class Counter:
    def add(self, number):
        return number + 1


def doubled(owner, original, number):
    return 2 * original(number)


def test_every_change_can_be_suspended_and_is_undone():
    patches, counter, module, calls = Patches(), Counter(), torch.nn.Identity(), []
    patches.intercept(counter, "add", doubled)
    patches.set_attribute(counter, "note", "ours")
    patches.add_hook(module.register_forward_hook(lambda *arguments: calls.append(1)))

    def state():
        calls.clear()
        module(0)
        return counter.add(1), hasattr(counter, "note"), len(calls)

    assert state() == (4, True, 1)
    with patches.suspended():
        assert state() == (2, False, 0)
    assert state() == (4, True, 1)
    patches.undo()
    assert state() == (2, False, 0) and vars(counter) == {}


def test_two_records_may_be_undone_in_the_order_in_which_they_were_made():
    first, second, counter = Patches(), Patches(), Counter()
    for patches in (first, second):
        patches.intercept(counter, "add", doubled)
    first.undo()
    assert counter.add(1) == 4
    second.undo()
    assert vars(counter) == {}


def test_a_method_that_a_class_inherits_is_intercepted_for_that_class_alone():
    class Child(Counter):
        pass

    patches = Patches()
    patches.intercept(Child, "add", lambda kind, original, counter, n: 2 * original(counter, n))
    assert (Child().add(1), Counter().add(1)) == (4, 2)
    patches.undo()
    assert Child().add(1) == 2 and "add" not in vars(Child)


def test_a_copy_shows_no_trace_of_an_intercept():
    patches, module = Patches(), torch.nn.Linear(1, 1)
    patches.intercept(module, "zero_grad", doubled)
    patches.keep_out_of_copies(module)
    assert vars(copy.deepcopy(module)).keys() == vars(torch.nn.Linear(1, 1)).keys()


def test_a_block_leaves_another_tools_patch_of_the_data_loader_in_place():
    def main():
        iterators, seen = dataloader._BaseDataLoaderIter, []

        def patch(ctx):
            inner = iterators.__next__
            iterators.__next__ = lambda self: seen.append(1) or inner(self)

        jobs.in_block(patch)()
        return next(iter(dataloader.DataLoader([7]))).item(), seen

    assert jobs.alone(main) == (7, [1])
