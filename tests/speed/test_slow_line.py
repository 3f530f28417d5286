"""The samples are made by hand, so nothing here is timed."""

import threading

import torch
from torch import nn

from gradwatch.read import frames
from gradwatch.read.frames import stack_of
from gradwatch.speed.slow_line import find_slow_line


def here():
    return stack_of(threading.get_ident())


def summarise(history):
    stacks = []
    for _ in history:
        stacks.append(here())  # first

        stacks.append(here())  # second
        stacks.append(here())  # third
    return stacks


def source_of(line):
    return frames.site_at(line.position).source


def weighted(*groups):
    return [(stack, seconds) for stack, seconds in groups for _ in range(12)]


def test_a_line_is_found_through_all_of_its_callers():
    one, *_ = summarise([0])
    other, *_ = summarise([0])
    line = find_slow_line(weighted((one, 3), (other, 3), (here(), 4)), here(), 0.5)
    assert source_of(line).endswith("# first")
    assert line.share == 0.6
    assert "history" in line.words()


def test_time_that_is_spread_over_an_inner_loop_goes_to_the_loop():
    samples = weighted(*((stack, 1) for stack in summarise([0])))
    assert source_of(find_slow_line(samples, here(), 0.5)) == "for _ in history:"


def test_the_training_loop_is_no_slow_line():
    first, second, closing = summarise([0])
    assert find_slow_line(weighted((first, 1), (second, 1), (closing, 1)), closing, 0.5) is None


def test_a_few_samples_show_nothing():
    first, _, closing = summarise([0])
    assert find_slow_line([(first, 1)] * 5, closing, 0.5) is None


def test_time_in_a_forward_is_told_apart():
    class Sampled(nn.Module):
        def forward(self, x):
            return here()

    in_model = Sampled()(torch.ones(1))
    outside = here()
    assert find_slow_line(weighted((in_model, 9), (outside, 1)), here(), 0.5).runs_model
    assert not find_slow_line(weighted((in_model, 1), (outside, 9)), here(), 0.5).runs_model


def test_the_words_of_a_line_include_what_its_variables_are_made_from():
    history, medians = [], []
    everything = list(history)
    medians.append((here(), sorted(everything)))
    words = find_slow_line([(medians[0][0], 1)] * 30, here(), 0.5).words()
    assert "history" in words
    assert "medians" not in words
