from tff_algos.runtime.backends.ray_cluster import Slots


def test_tasks_fill_the_nodes_and_each_gpu_gets_two_clients():
    assert Slots.of([{}, {"CPU": 2}]) == (2, 1, 0)
    assert Slots.of([{"CPU": 48, "GPU": 2}, {"CPU": 32, "GPU": 4}]) == (6, 2, 1)
    assert Slots.of([{"CPU": 16, "GPU": 4}]) == (4, 2, 1)
    assert Slots.of([{"CPU": 64, "GPU": 1}]) == (1, 2, 1)
    assert Slots.of([{"CPU": 4, "GPU": 8}]) == (4, 1, 1)
    assert Slots.of([{"CPU": 4, "GPU": 1}, {"CPU": 4}]).gpus == 0


def test_each_task_is_a_subtree_of_the_cohort():
    for cohort in (1, 7, 100, 10_000):
        parts = Slots(3, 6, 0).split(cohort)
        assert [at for part in parts for at in part] == [*range(cohort)]
        assert all(part.start % (1 << (len(part) - 1).bit_length()) == 0 for part in parts)
