from benchmarks import chaos


def test_a_slice_of_the_chaos_run():
    result = chaos.run(faulty_jobs=10, healthy_jobs=2, at_once=2)
    assert (result["hangs"], result["wrong culprits"], result["false alarms"]) == (0, 0, 0)
