import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distctx import EnvResolver, ExplicitResolver, LaunchError, LaunchInfo, resolve
from distctx.launch.resolvers.schedulers import expand_hostlist

CASES = json.loads((Path(__file__).parent.parent / "fixtures" / "launchers.json").read_text())
BY_NAME = {case["name"]: case["environ"] for case in CASES}
SLURM = BY_NAME["slurm-cyclic"]
PLAIN = {"RANK": "1", "WORLD_SIZE": "2"}
SPELLINGS = {"as given": "{}", "padded": " {} \r\n", "quoted": "'{}'"}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_recorded_environment_resolves_as_it_must(case, spelling):
    environ = {name: SPELLINGS[spelling].format(v) for name, v in case["environ"].items()}
    if names := case["expect"].get("error_mentions"):
        with pytest.raises(LaunchError) as caught:
            resolve(environ)
        assert all(name in str(caught.value) for name in names)
    else:
        info = resolve(environ)
        assert {field: getattr(info, field) for field in case["expect"]} == case["expect"]


@given(data=st.data(), case=st.sampled_from([c for c in CASES if c["environ"]]))
def test_any_damaged_value_resolves_or_is_a_launch_error(data, case):
    for name in case["environ"]:
        junk = data.draw(st.text(max_size=9) | st.sampled_from(["-1", "[", "[]", "{}", "²", "1e3"]))
        try:
            info = resolve({**case["environ"], name: junk})
        except LaunchError as error:
            assert "_" in str(error) or "RANK" in str(error)
        else:
            assert 0 <= info.rank < info.world_size


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        ({**PLAIN, "MASTER_ADDR": "node1:29500"}, "MASTER_ADDR='node1:29500'.*MASTER_PORT"),
        ({**PLAIN, "LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "2"}, "LOCAL_RANK=2 must be below"),
        ({**PLAIN, "RANK": "-1"}, "RANK='-1'"),
        ({**PLAIN, "WORLD_SIZE": "0"}, "WORLD_SIZE=0"),
        ({**SLURM, "SLURM_PROCID": ""}, "SLURM_PROCID is not set"),
        ({**SLURM, "SLURM_STEP_NODELIST": "n[1-999999999999]"}, "more than 100000 hosts"),
        ({**SLURM, "SLURM_STEP_NODELIST": "n[1-999][1-999][1-999]"}, "more than 100000 hosts"),
        ({"SM_HOSTS": '["a"]', "SM_CURRENT_HOST": "b"}, "SM_CURRENT_HOST='b'"),
        ({"DISTCTX_LAUNCHER": "slurm"}, "variables are not set"),
        ({"DISTCTX_LAUNCHER": "sge"}, "no such launcher.*torchrun"),
    ],
)
def test_a_broken_launch_names_the_variable_and_its_value(environ, words):
    with pytest.raises(LaunchError, match=words):
        resolve(environ)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu[08-10,12]", "gpu08 gpu09 gpu10 gpu12"),
        ("a[1-2]b[3-4],c", "a1b3 a1b4 a2b3 a2b4 c"),
        ("n[9-10].example.org", "n9.example.org n10.example.org"),
    ],
)
def test_node_lists_are_read_in_full(text, hosts):
    assert expand_hostlist(text) == hosts.split()


@pytest.mark.parametrize("text", ["a[1", "a1]", "a[]", "a[3-1]", "a[[1]]", "a[x]", "$(hostname)"])
def test_malformed_node_lists_are_refused(text):
    with pytest.raises(ValueError, match=r"out of place|not an ascending range"):
        expand_hostlist(text)


def test_the_port_comes_from_the_job_and_is_the_same_on_its_ranks():
    port = resolve(SLURM).master_port
    assert port == resolve({**SLURM, "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}).master_port
    assert port != resolve({**SLURM, "SLURM_STEP_ID": "1"}).master_port
    assert port != resolve({**SLURM, "SLURM_JOB_ID": "6"}).master_port


def test_plain_ranks_take_their_address_from_the_scheduler_around_them():
    info = resolve({**SLURM, "RANK": "9", "WORLD_SIZE": "14"})
    assert (info.launcher, info.rank, info.master_addr) == ("env", 9, "gpu08") and info.master_port


def test_world_size_alone_supplies_what_the_launcher_leaves_out():
    info = resolve({**BY_NAME["error-pals-with-pmix-gives-no-size"], "WORLD_SIZE": "24"})
    assert (info.launcher, info.world_size) == ("pals", 24)


def test_the_main_node_of_aws_batch_is_rank_zero_whatever_its_index():
    base = {"AWS_BATCH_JOB_NUM_NODES": "3", "AWS_BATCH_JOB_MAIN_NODE_INDEX": "2"}
    infos = [
        resolve({**base, "AWS_BATCH_JOB_NODE_INDEX": str(i), "AWS_BATCH_JOB_ID": f"job#{i}"})
        for i in range(3)
    ]
    assert [info.rank for info in infos] == [2, 1, 0] and len({i.master_port for i in infos}) == 1


class Site(EnvResolver):
    name = "site"

    def resolve(self, environ):
        return LaunchInfo("site", int(environ["SITE"]), 9) if "SITE" in environ else None


def test_a_launcher_is_added_by_argument_and_forced_by_name():
    assert resolve({**SLURM, "SITE": "3"}, [Site()]).launcher == "site"
    assert resolve(SLURM, [Site()]).launcher == "slurm"
    assert resolve({**SLURM, **PLAIN, "WORLD_SIZE": "7", "DISTCTX_LAUNCHER": "slurm"}).rank == 4
    assert resolve({**SLURM, "RANK": "x", "DISTCTX_LAUNCHER": " Single"}).world_size == 1


@pytest.mark.parametrize("target", ["Site", "Absent"])
def test_a_launcher_is_added_by_entry_point(target, tmp_path, monkeypatch):
    info = tmp_path / "site_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: site-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[distctx.resolvers]\nsite = {__name__}:{target}\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    if target == "Site":
        assert resolve({**SLURM, "SITE": "3"}).rank == 3
    else:
        with pytest.raises(LaunchError, match=r"plug-in 'site' .* does not load"):
            resolve({})


def test_the_plug_in_of_a_shadowed_copy_is_passed_over(tmp_path, monkeypatch):
    for folder, target in (("new", "Site"), ("old", "Absent")):
        info = tmp_path / folder / "site_plugin-1.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: site-plugin\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[distctx.resolvers]\nsite = {__name__}:{target}\n")
        monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / folder)])
    assert resolve({}).launcher == "single"


def test_explicit_ranks_are_checked_when_given():
    with pytest.raises(LaunchError, match="rank=2 must be below world_size=2"):
        ExplicitResolver(2, 2)
    assert ExplicitResolver(0, 2).resolve({"MASTER_PORT": "7"}).master_port == 7
