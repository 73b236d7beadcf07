"""A private name that has gone is an error that names the versions, and never a wrong result."""

import ast
import importlib.metadata
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from distctx import UsageError
from distctx._adapters import versions
from tests import jobs, training

pytestmark = pytest.mark.quick
PACKAGE = Path(versions.__file__).parents[1]
ADAPTERS = sorted([*PACKAGE.glob("_adapters/*.py"), *PACKAGE.glob("backends/*/*adapter.py")])
# Python's and our own, and those of multiprocessing, which torch does not change.
NOT_A_LIBRARYS = {"_replace", "_ends", "_popen", "_send_signal"}


def train(ctx):
    return training.with_an_engine(ctx, "SGD", 0.2, 3).updates


def load(ctx):
    return list(ctx.loader(range(4), train=True))


def stream(ctx):
    import datasets

    rows = datasets.Dataset.from_dict({"x": range(4)}).to_iterable_dataset()
    del rows._distributed
    return list(ctx.loader(rows, train=True))


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_each_adapter_lists_every_private_name_that_it_uses(path):
    tree = ast.parse(path.read_text())
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    listed = set(re.findall(r"\w+", " ".join(t for t in texts if isinstance(t, str))))
    used = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and re.match("_[A-Za-z]", node.attr)
        if getattr(node.value, "id", None) != "self"
    }
    assert used - listed - NOT_A_LIBRARYS == set()


FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
ZERO_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"


@pytest.mark.parametrize(
    ("kind", "use", "owner", "name"),
    [
        ("ddp", train, "torch.distributed.distributed_c10d", "_new_process_group_helper"),
        ("ddp", train, "torch._C", "_will_engine_execute_node"),
        ("ddp", train, "torch.nn.parallel:DistributedDataParallel", "_inside_ddp_forward"),
        ("ddp", train, "torch.nn:Module", "_load_from_state_dict"),
        ("ddp", train, "torch.autograd.profiler", "_is_profiler_enabled"),
        ("ddp", load, "torch.utils.data._utils.worker", "_worker_info"),
        (2, train, ZERO_2, "_update_scale"),
        (2, train, "deepspeed.utils.groups", "_release_process_group_references"),
        *[("fsdp", train, FSDP_GROUP, "post_backward")] * training.HAS_FSDP,
    ],
)
def test_a_name_that_has_gone_is_an_error_that_names_both_versions(kind, use, owner, name):
    def main():
        delattr(pkgutil.resolve_name(owner), name)
        for path in (path for path in ADAPTERS if "def check(" in path.read_text()):
            module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
            pkgutil.resolve_name(f"distctx.{module}:check").cache_clear()
        with pytest.raises(UsageError) as caught:
            jobs.in_block(use, backend=training.backend(kind))()
        return str(caught.value)

    library = owner.partition(".")[0].partition(":")[0]
    message = jobs.alone(main)
    assert name in message and f"{library} {importlib.metadata.version(library)} " in message
    assert f"known to work is {versions.NEWEST_TESTED[library]}." in message


def test_so_is_one_that_a_hugging_face_stream_has_lost():
    def main():
        with pytest.raises(UsageError, match=r"_distributed, which datasets \d"):
            jobs.in_block(stream)()

    jobs.alone(main)


def test_every_library_that_an_adapter_checks_has_a_known_release():
    checked = re.compile(r'require(?:_of|_in_source)?\(\s*"(\w+)')
    libraries = {name for path in ADAPTERS for name in checked.findall(path.read_text())}
    assert "webdataset" in libraries and libraries <= versions.NEWEST_TESTED.keys()


def test_a_name_that_only_some_objects_have_is_looked_for_in_the_source():
    versions.require_in_source("torch.nn.modules.linear", "gone|in_features")
    with pytest.raises(UsageError, match=r"_gone in torch\.nn\.modules\.linear, which torch"):
        versions.require_in_source("torch.nn.modules.linear", "_gone")


def test_fsdp_says_which_torch_it_needs():
    def main():
        from distctx.backends.fsdp import adapter

        adapter.TORCH_VERSION = torch.torch_version.TorchVersion("2.6.0")
        model = nn.Linear(1, 1)
        with pytest.raises(UsageError, match=r"FSDP needs torch 2\.7, and this is 2\.6\.0"):
            jobs.in_block(lambda ctx: ctx.prepare(model, None), backend="fsdp")()

    jobs.alone(main)
