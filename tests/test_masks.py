"""What the consumers of a real dense block see. No test here knows how the masks are drawn."""

import math
from typing import NamedTuple

import pytest
import torch
from conftest import assert_rate
from hypothesis import example, given
from hypothesis import strategies as st

from densenet import DenseBlock
from dropout import GRANULARITIES, Scheme, SourceDropout
from schedules import SCHEDULES

N = 30_000  # samples
K = 2  # channels in each source
PIXELS = 2
each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)


class Block(NamedTuple):
    n: int
    scheme: Scheme

    def survival(self, i, j):
        return SCHEDULES[self.scheme.schedule](i, j, self.n, self.scheme.min_survival)

    def steps(self, count=1):
        """For each step, seen[j][sample, i, channel, pixel], when every feature is 1."""
        torch.manual_seed(0)
        block, inputs = DenseBlock(K, self.n, K, False, self.scheme), []
        ones = torch.ones(N, K, PIXELS, 1)
        for layer in block.layers:
            layer.forward = lambda x: inputs.append(x) or ones
        for _ in range(count):
            inputs.clear()
            inputs.append(block(ones))
            yield {j: x.view(N, j, K, PIXELS) for j, x in enumerate(inputs, 1)}


class Value(NamedTuple):
    """One value of source i, as consumer j sees it."""

    i: int
    j: int
    channel: int = 0
    pixel: int = 0

    def of(self, seen):
        return seen[self.j][:, self.i, self.channel, self.pixel]


def blocks(location="pre", granularities=GRANULARITIES, schedules=("uniform", "v1", "v2", "v3")):
    choices = st.sampled_from(granularities), st.sampled_from(schedules), st.floats(0.1, 0.9)
    return st.builds(Block, st.integers(2, 6), st.builds(Scheme, st.just(location), *choices))


@st.composite
def pairs(draw, differing, **choices):
    """A block and two of its values, which differ in this coordinate alone, or in none."""
    block = draw(blocks(**choices))
    j = draw(st.integers(2, block.n + 1))
    i = draw(st.integers(0, min(j - 1, block.n - 1)))
    one = Value(i, j, draw(st.integers(0, K - 1)), draw(st.integers(0, PIXELS - 1)))
    if differing is None:
        return block, one, one
    ranges = {"i": range(j), "j": range(i + 1, block.n + 2), "channel": range(K)}
    others = [x for x in ranges.get(differing, range(PIXELS)) if x != getattr(one, differing)]
    return block, one, one._replace(**{differing: draw(st.sampled_from(others))})


def assert_independent(block, one, other):
    (seen,) = block.steps()
    both_kept = (one.of(seen) > 0) & (other.of(seen) > 0)
    assert_rate(both_kept, block.survival(one.i, one.j) * block.survival(other.i, other.j))


@given(blocks())
def test_every_connection_survives_as_scheduled_and_is_scaled_to_keep_its_mean(block):
    (seen,) = block.steps()
    for j in range(1, block.n + 2):
        for i in range(j):
            values, survival = Value(i, j).of(seen), block.survival(i, j)
            assert_rate(values > 0, survival)
            assert torch.allclose(values[values != 0], torch.tensor(1 / survival))


@example((Block(4, Scheme()), Value(0, 4), Value(0, 5)))
@given(pairs("j"))
def test_masks_are_independent_across_consumers(pair):
    assert_independent(*pair)


@example((Block(4, Scheme()), Value(0, 5), Value(1, 5)))
@given(pairs("i"))
def test_masks_are_independent_across_sources(pair):
    assert_independent(*pair)


@example((Block(4, Scheme()), Value(0, 5, 0), Value(0, 5, 1)))
@given(pairs("channel", granularities=["unit", "channel"]))
def test_unit_and_channel_masks_are_independent_across_channels(pair):
    assert_independent(*pair)


@given(pairs("pixel", granularities=["unit"]))
def test_unit_masks_are_independent_across_pixels(pair):
    assert_independent(*pair)


@example((Block(4, Scheme()), Value(0, 5), None), 1)
@given(pairs(None), st.integers(1, 64))
def test_masks_are_independent_across_samples(pair, apart):
    block, value, _ = pair
    (seen,) = block.steps()
    kept = (value.of(seen) > 0)[: N - N % (2 * apart)].view(-1, 2, apart)
    assert_rate(kept[:, 0] & kept[:, 1], block.survival(value.i, value.j) ** 2)


@example((Block(4, Scheme()), Value(0, 5), None), 1)
@given(pairs(None), st.integers(1, 3))
def test_masks_are_independent_across_steps(pair, apart):
    block, value, _ = pair
    first, *_, last = block.steps(apart + 1)
    both_kept = (value.of(first) > 0) & (value.of(last) > 0)
    assert_rate(both_kept, block.survival(value.i, value.j) ** 2)


@given(blocks(granularities=["channel", "layer"]))
def test_one_draw_covers_a_whole_feature_map_or_a_whole_source(block):
    (seen,) = block.steps()
    for x in seen.values():
        first = x[:, :, :1, :1] if block.scheme.granularity == "layer" else x[:, :, :, :1]
        assert (x == first).all()


@given(blocks("standard", schedules=["uniform"]))
def test_standard_dropout_loses_a_feature_for_every_later_consumer(block):
    (seen,) = block.steps()
    for i in range(1, block.n + 1):
        stored = seen[i + 1][:, i]
        assert_rate(stored[:, 0, 0] > 0, block.scheme.min_survival)
        assert all(torch.equal(seen[j][:, i], stored) for j in range(i + 1, block.n + 2))
    assert all((x[:, 0] == 1).all() for x in seen.values()), "the block's input is never masked"


@given(blocks())
def test_pre_dropout_loses_it_only_with_the_product_of_the_drop_rates(block):
    (seen,) = block.steps()
    for i in range(block.n + 1):
        consumers = range(i + 1, block.n + 2)
        lost = torch.stack([Value(i, j).of(seen) == 0 for j in consumers]).all(0)
        assert_rate(lost, math.prod(1 - block.survival(i, j) for j in consumers))


@each_granularity
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_evaluation_and_survival_one_are_exact_identities(granularity, dtype):
    x = torch.randn(2000, 4, 2, 2).to(dtype)
    assert torch.equal(SourceDropout([4], [1.0], granularity)(x), x)
    assert torch.equal(SourceDropout([4], [0.5], granularity).eval()(x), x)


@each_granularity
def test_bf16_features_get_fp32_draws(granularity):
    """bf16 has no number between 0.9961 and 1, so bf16 draws would drop nothing here."""
    masked = SourceDropout([1], [0.998], granularity)(torch.ones(N, 1, dtype=torch.bfloat16))
    assert masked.dtype == torch.bfloat16
    assert abs((masked == 0).sum() - 60) < 6 * math.sqrt(60)  # Poisson, six deviations


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casting_a_model_leaves_its_survivals_as_they_were(dtype):
    dropout = SourceDropout([1], [0.999]).to(dtype)
    assert torch.equal(dropout.survival, torch.tensor([0.999]))
    dropped = (dropout(torch.ones(4 * N, 1, dtype=dtype)) == 0).sum()
    assert abs(dropped - 120) < 6 * math.sqrt(120)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: SourceDropout([1], [0.0]), r"\(0, 1\]"),
        (lambda: SourceDropout([1], [1.1]), r"\(0, 1\]"),
        (lambda: SourceDropout([1, 2], [1.0]), "2 widths but 1"),
        (lambda: SourceDropout([1], [0.5], "pixel"), "granularity 'pixel'"),
        (lambda: SourceDropout([1], [0.5])(torch.ones(2, 3)), "1 channels, got 3"),
        (lambda: Scheme(min_survival=math.nan), r"\(0, 1\]"),
        (lambda: Scheme("standard", "unit", "v3"), "needs location pre"),
    ],
)
def test_meaningless_dropout_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
