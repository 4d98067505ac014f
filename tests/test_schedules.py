from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from schedules import by_input_size, uniform, v1, v2, v3

PAPERS = uniform, v1, v2, v3
lowest = st.floats(0.01, 0.99)
blocks = given(n=st.integers(1, 60), q=lowest)


def connections(n):
    return [(i, j) for j in range(1, n + 2) for i in range(j)]


@blocks
def test_every_survival_lies_between_the_minimum_and_one(n, q):
    for schedule in PAPERS:
        assert all(q - 1e-12 <= schedule(i, j, n, q) <= 1 for i, j in connections(n))


@blocks
def test_uniform_is_constant(n, q):
    assert {uniform(i, j, n, q) for i, j in connections(n)} == {q}


@blocks
def test_v1_falls_linearly_with_the_consumer_and_ignores_the_source(n, q):
    assert (v1(0, 1, n, q), v1(0, n + 1, n, q)) == (1, approx(q))
    steps = [v1(0, j, n, q) - v1(0, j + 1, n, q) for j in range(1, n + 1)]
    assert steps == approx([(1 - q) / n] * n)
    assert all(v1(i, j, n, q) == v1(0, j, n, q) for i, j in connections(n))


@blocks
def test_v2_is_v1_reversed(n, q):
    assert all(v2(i, j, n, q) == v1(0, n + 2 - j, n, q) for i, j in connections(n))


@blocks
def test_v3_always_keeps_the_newest_source_and_the_farthest_least(n, q):
    assert all(v3(j - 1, j, n, q) == 1 for j in range(1, n + 2))
    assert v3(0, n + 1, n, q) == approx(q)


@blocks
def test_v3_falls_by_one_fixed_step_per_unit_of_distance(n, q):
    for i, j in connections(n):
        if i + 1 < j:
            assert abs(v3(i + 1, j, n, q) - v3(i, j, n, q) - (1 - q) / n) < 1e-12
            assert abs(v3(i, j - 1, n, q) - v3(i, j, n, q) - (1 - q) / n) < 1e-12


def test_the_lowest_survival_is_a_half_by_default():
    for schedule in PAPERS:
        assert min(schedule(i, j, 16) for i, j in connections(16)) == 0.5


@given(st.lists(st.integers(1, 9), min_size=2, max_size=20), lowest)
def test_survival_falls_linearly_from_the_largest_input_to_the_smallest(sizes, q):
    ranked = sorted(zip(sizes, by_input_size(sizes, q), strict=True), key=lambda site: -site[0])
    steps = [a - b for (_, a), (_, b) in pairwise(ranked)]
    assert ranked[0][1] == 1 and steps == approx([(1 - q) / len(steps)] * len(steps))


def test_a_lone_site_is_dropped_too():
    assert by_input_size([7]) == [0.5]
