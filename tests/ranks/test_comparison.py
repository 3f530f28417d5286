import pytest
import torch

from gradwatch.ranks.checksums import Reading, bits, norm
from gradwatch.ranks.comparison import Difference
from gradwatch.ranks.notes import Details, Sums


def details(weights):
    sums, norms = (Reading(weights, measure).numbers() for measure in (bits, norm))
    return Details(8, 8, {name: Sums(0, 1, sums[name], sums[name], norms[name]) for name in weights}, {}, None, None)


@pytest.fixture
def weights():
    return {str(index): torch.randn(50, 50) for index in range(6)}


def test_the_last_bits_of_every_weight_are_rounding(weights):
    rounded = {name: weight.nextafter(torch.randn(50, 50)) for name, weight in weights.items()}
    assert Difference(details(weights), details(rounded)).is_rounding


def test_a_real_change_of_every_weight_is_not_rounding(weights):
    moved = {name: weight + 0.01 * torch.randn(50, 50) for name, weight in weights.items()}
    assert not Difference(details(weights), details(moved)).is_rounding


def test_the_last_bits_of_one_weight_are_not_rounding(weights):
    difference = Difference(details(weights), details(weights | {"2": weights["2"].nextafter(torch.tensor(9.0))}))
    assert (difference.keys, difference.is_rounding) == (["2"], False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_a_checksum_shows_one_element_and_not_the_layout(dtype):
    weight = torch.randn(8, 3, 5, 5).to(dtype)
    changed = weight.clone()
    changed[1, 1, 1, 1] *= 1.02
    assert bits(weight) == bits(weight.to(memory_format=torch.channels_last)) != bits(changed)
