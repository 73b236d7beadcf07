import functools
import secrets
import sys
from pathlib import Path

import pytest
import torch

import distctx
from distctx import CheckpointError, Timeouts, UsageError
from distctx.checkpoint.s3 import part_size
from distctx.testing import fake_context
from distctx.training.state.deferred import Deferred
from tests import jobs, s3, stores, training
from tests.checkpoint import histories, kills

pytestmark = pytest.mark.usefixtures("with_libraries")

pytest.importorskip("s3fs")


@pytest.fixture(scope="module")
def server():
    with s3.server() as running:
        yield running


@pytest.fixture
def bucket(server):
    return server.make_bucket(f"bucket-{secrets.token_hex(4)}")


def listing(url):
    import fsspec

    fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    return [path.removeprefix(f"{root}/") for path in fs.find(root)]


@pytest.mark.parametrize("kind", ["ddp", 3, *training.FSDP])
def test_a_run_resumes_prunes_and_exports(server, bucket, kind, tmp_path):
    def rank(ctx):
        expected, _ = training.resumable(ctx, tmp_path)
        training.resumable(ctx, f"{bucket}/run", stop=2)
        weights, resumed = training.resumable(ctx, f"{bucket}/run")
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)

        engine = training.with_an_engine(ctx, "AdamW", None, 1)
        checkpoints = ctx.checkpoints(f"{bucket}/other/", {"engine": engine}, keep=1)
        for step in (1, 2, 3):
            checkpoints.save(step, background=True, pin="best" if step == 1 else False)
        checkpoints.wait()
        if state := engine.full_state_dict():
            torch.testing.assert_close(distctx.read_weights(f"{bucket}/other", step="best"), state)
        folders = {name.partition("/")[0] for name in listing(f"{bucket}/other")}
        return resumed, checkpoints.steps(), sorted(folders)

    results = jobs.run(rank, 2, server.environment, backend=training.backend(kind))
    assert results == [(2, [1, 3], ["step-00000001", "step-00000003"])] * 2


def test_one_file_of_several_parts_is_written_whole_or_not_at_all(server, bucket):
    endpoint = server.environment["AWS_ENDPOINT_URL"]

    def rank(ctx):
        url, options = f"{bucket}/models/model.pt", {"endpoint_url": endpoint}
        ctx.save(torch.arange(5_000_000), url, storage_options=options)
        if ctx.is_leader:
            with pytest.raises(CheckpointError, match="pickle"):
                ctx.save([torch.ones(5_000_000), lambda: None], url, storage_options=options)
        with pytest.raises(FileNotFoundError):
            ctx.load(f"{bucket}/absent.pt", storage_options=options)
        return torch.equal(ctx.load(url, storage_options=options), torch.arange(5_000_000))

    assert jobs.run(rank, 2, s3.ENVIRONMENT) == [True, True]


@pytest.mark.parametrize(
    ("outage", "words"), [("down", "reached|answered"), ("frozen", "answered")]
)
def test_an_outage_is_an_error_on_every_rank_and_never_a_start_from_zero(
    server, bucket, outage, words
):
    def rank(ctx):
        state = {"value": 1}
        checkpoints = ctx.checkpoints(f"{bucket}/run", {"state": state}, keep=1)
        checkpoints.save(1)
        state["value"] = 2
        jobs.announce("saved")
        jobs.wait_for("outage")
        with distctx.DistributedContext.auto(timeouts=Timeouts(unreachable=1)):
            checkpoints.save(2, background=True)
            for call in (checkpoints.wait, checkpoints.restore, lambda: checkpoints.save(2)):
                with pytest.raises(CheckpointError, match=words) as caught:
                    call()
                assert isinstance(caught.value.__cause__, ConnectionError)
        jobs.announce("refused")
        jobs.wait_for("back")
        return checkpoints.restore(), state

    with jobs.Job(jobs.in_block(rank), 2, server.environment) as job:
        job.wait_for("saved")
        with getattr(server, outage)():
            job.announce("outage")
            job.wait_for("refused")
        job.announce("back")
        assert jobs.values(job.finish()) == [(1, {"value": 1})] * 2


def test_a_missing_bucket_is_not_an_empty_one(server, bucket):
    def main():
        assert fake_context().checkpoints(f"{bucket}/new", {}).restore() is None
        for call in ("restore", "steps"):
            with pytest.raises(CheckpointError, match="bucket of s3://misspelt/run does not exist"):
                getattr(fake_context().checkpoints("s3://misspelt/run", {}), call)()
        with pytest.raises(CheckpointError, match="bucket"):
            fake_context().save(1, "s3://misspelt/model.pt")

    jobs.alone(main, server.environment)


def test_refused_credentials_are_named():
    def main():
        with pytest.raises(CheckpointError, match="refuses the credentials") as caught:
            fake_context().checkpoints("s3://bucket/run", {}).restore()
        return isinstance(caught.value.__cause__, ConnectionError)

    with s3.server(checks_credentials=True) as strict:
        assert jobs.alone(main, strict.environment) is False


def test_kills_and_outages_lose_nothing(server):
    assert kills.killing(server, 4)["lost"] == kills.outages(server, 2)["lost"] == 0


def test_other_file_systems_of_fsspec_work(tmp_path):
    for root in (f"memory://{secrets.token_hex(4)}", f"file://{tmp_path}"):
        state = {"value": torch.ones(3)}
        checkpoints = fake_context().checkpoints(f"{root}/run", {"state": state}, keep=1)
        checkpoints.save(1), checkpoints.save(2)
        state.clear()
        assert (checkpoints.steps(), checkpoints.restore(), len(state["value"])) == ([2], 2, 3)
    assert [path.name for path in tmp_path.glob("run/*")] == ["step-00000002"]


def test_a_url_is_never_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    ctx = fake_context()
    with pytest.raises(CheckpointError, match=r"pip install 'distctx\[gcs\]'"):
        ctx.checkpoints("gs://bucket/run", {})
    with pytest.raises(CheckpointError, match="no protocol 's4'"):
        ctx.save({}, "s4://bucket/model.pt")
    with pytest.raises(UsageError, match="lost a slash"):
        ctx.checkpoints(Path("s3://bucket/run"), {})
    assert not list(tmp_path.iterdir())


def test_random_histories_lose_nothing(server, bucket):
    def main():
        return [histories.play(f"{bucket}/{seed}", seed)["save"] for seed in range(2)]

    assert sum(jobs.alone(main, server.environment)) > 10


@pytest.mark.parametrize("path", ["//run", "/runs//run"])
def test_a_doubled_slash_counts_as_one_unless_objects_are_stored_under_it(server, bucket, path):
    def main():
        import s3fs

        def open_at(url):
            return fake_context().checkpoints(url, {"state": {}}, keep=1)

        doubled, single = bucket + path, bucket + path.replace("//", "/")
        open_at(doubled).save(1)
        assert open_at(doubled).restore() == open_at(single).restore() == 1

        store = s3fs.S3FileSystem(skip_instance_cache=True)
        for name in listing(single):  # to where 0.2.0 would have put them
            store.pipe_file(f"{doubled}/{name}", store.cat_file(f"{single}/{name}"))
            store.rm_file(f"{single}/{name}")
        resumed = open_at(doubled)
        assert resumed.restore() == 1
        resumed.save(2)
        return open_at(doubled).steps(), open_at(single).steps()

    assert jobs.alone(main, server.environment) == ([2], [])


def with_odd_s3(test, *habits):
    """`test(store, open_at)` in a fresh process, where `open_at` is as `ctx.checkpoints`."""

    def main():
        import s3fs

        store, name = stores.OddS3(*habits), f"bucket-{secrets.token_hex(4)}"
        with stores.serving(store) as url, distctx.DistributedContext.auto() as ctx:
            options = {"storage_options": {"endpoint_url": url}}
            s3fs.S3FileSystem(endpoint_url=url).mkdir(name)
            return test(store, functools.partial(ctx.checkpoints, f"s3://{name}/run", **options))

    return jobs.alone(main, s3.ENVIRONMENT)


def in_shards(tensor):
    return Deferred(tensor.shape, tensor.dtype, tensor.clone)


@pytest.mark.parametrize(
    ("habit", "keep", "steps"),
    [("no conditional PUT", 1, [3]), ("no deletes", None, [1, 2, 3]), ("no deletes", 1, [1, 2, 3])],
)
def test_a_store_with_fewer_features_works(habit, keep, steps):
    def test(store, open_at):
        checkpoints = open_at({"state": {"x": in_shards(torch.ones(2))}}, keep=keep)
        for step in (1, 2, 3):
            checkpoints.save(step, background=step == 2)
        return checkpoints.steps(), checkpoints.restore()

    assert with_odd_s3(test, habit) == (steps, 3)


def test_parts_go_up_together_completion_may_be_slow_and_a_shard_is_read_once():
    def test(store, open_at):
        values = torch.arange(10_000_000.0)
        state = {"x": in_shards(values)}
        checkpoints = open_at({"state": state})
        checkpoints.steps()
        with distctx.DistributedContext.auto(timeouts=Timeouts(unreachable=5)):
            checkpoints.save(1)
        checkpoints.restore()
        assert torch.equal(state["x"], values) and store.parts_overlap.is_set()
        return store.bytes_read / values.nbytes

    assert 1 <= with_odd_s3(test, "slow completion") < 1.1


def test_the_parts_of_an_object_grow_within_the_limits_of_s3():
    sizes = list(map(part_size, range(10_000)))
    assert max(sizes) <= 5 * 2**30 and sum(sizes) > 2 * 2**40


@pytest.mark.parametrize("keeps_folders", [False, True])
def test_gcs_saves_prunes_and_resumes_through_gcsfs(keeps_folders):
    def main():
        store = stores.GCS(keeps_folders)
        with stores.serving(store) as url:
            options = {"token": "anon", "endpoint_url": url, "project": "none"}

            def open_at(place, state):
                ctx = fake_context()
                return ctx.checkpoints(
                    f"gs://{place}", {"s": state}, keep=2, storage_options=options
                )

            for step in (1, 2):  # saves that are cut off after their first file
                first = open_at("bucket/run", {"x": in_shards(torch.ones(2))})
                assert first.restore() is None
                first._directory.commit = lambda *args: sys.exit()
                with pytest.raises(SystemExit):
                    first.save(step)
            values, fresh = torch.arange(5_000_000.0), {}
            checkpoints = open_at("bucket/run", {"x": values, "y": in_shards(torch.ones(2))})
            assert checkpoints.restore() is None
            for step in range(1, 5):
                checkpoints.save(step)
            assert open_at("bucket/run", fresh).restore() == 4 and torch.equal(fresh["x"], values)
            assert sum(name.endswith("state.pt") for name in store.objects) == 2
            with pytest.raises(CheckpointError, match="bucket of gs://other/run does not exist"):
                open_at("other/run", {}).restore()
            store.refuses = True
            with pytest.raises(CheckpointError, match="refuses the credentials") as caught:
                checkpoints.restore()
            assert not isinstance(caught.value.__cause__, ConnectionError)

    (outcome,) = jobs.outcomes_of(main, [{}], stores.GCS_ENVIRONMENT)
    assert jobs.values([outcome]) == [None] and "damaged" not in outcome.output
