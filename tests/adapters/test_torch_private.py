"""The facts about torch's private names that the rest of the suite would not isolate."""

import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from distctx._adapters import autograd_private, c10d_private, module_private
from distctx.health.recovery import ending
from tests import jobs

pytestmark = pytest.mark.quick


def test_a_store_answers_our_ping():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with socket.create_connection(("127.0.0.1", store.port), timeout=60) as link:
        link.sendall(c10d_private.STORE_PING)
        assert link.recv(16) == c10d_private.STORE_PONG


def test_groups_can_be_listed_counted_timed_and_broken():
    def main():
        dist.init_process_group("gloo")
        world, store = dist.group.WORLD, c10d_private.default_store()
        ours = c10d_private.new_subgroup("ours", [0, 1], store, timedelta(seconds=60))
        assert c10d_private.all_groups() == [world, ours] and dist.new_group().group_name == "1"
        before = c10d_private.operations(ours)
        dist.all_reduce(torch.ones(1), group=ours)
        assert c10d_private.operations(ours) == before + 1
        dist.barrier()
        if dist.get_rank():
            return jobs.wait_for("done") and None
        c10d_private.set_timeout(ours, timedelta(milliseconds=50))
        if torch.__version__ >= "2.9":
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(torch.ones(1), group=ours)
        blocked = dist.all_reduce(torch.ones(1), async_op=True)
        ending.close_gloo(c10d_private.gloo_behind(world))
        with pytest.raises(RuntimeError):
            blocked.wait()
        return jobs.announce("done")

    assert jobs.values(jobs.outcomes_of(main, 2)) == [None, None]


def test_backward_callbacks_run_in_order_and_know_their_pass():
    model, events = nn.Linear(1, 1), []

    def began(gradient):
        events.append(autograd_private.backward_id() >= 0)
        events.append(autograd_private.accumulates_into(model.parameters()))
        autograd_private.after_backward(
            lambda: autograd_private.after_backward(lambda: events.append(2))
        )
        autograd_private.after_backward(lambda: events.append(1))

    output = model(torch.ones(1))
    output.register_hook(began)
    torch.autograd.grad(output, model.weight, retain_graph=True)
    output.backward()
    assert events == [True, False, 1, 2, True, True, 1, 2]


def test_the_names_that_wrappers_and_state_use():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    model = Extra()
    assert module_private.behind_compile(torch.compile(model)) is model
    assert list(model.state_dict()) == [module_private.EXTRA_STATE]
    assert module_private.compiler_loaded()
