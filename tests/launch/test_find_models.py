import copy

import pytest
import torch
from torch import nn

from gradwatch.launch.find_models import MODELS_ON_SIGHT, PATIENCE, ModelFinder
from gradwatch.read.modules import model_name


class Adopted(list):
    """The models that a finder chose, in a process where the script itself watches `foreign`."""

    def __init__(self, is_profiling=False):
        self.foreign, self.updates, self.passed_over = [], 0, 0
        self.ran_earlier = []
        self.finder = ModelFinder(self, is_profiling)
        self.see, self.adopt = self.finder.before_forward, self.append

    def is_adopted(self, thing):
        return _is_in(thing, self)

    def is_watched(self, thing):
        return _is_in(thing, [*self, *self.foreign])

    def steps(self):
        return self.updates

    def note_earlier_forwards(self):
        self.ran_earlier.append(self[-1])

    def note_passed_over(self, models):
        self.passed_over = models


def _is_in(thing, models):
    parts = (model if isinstance(model, list) else [*model.modules(), *model.parameters()] for model in models)
    return any(thing is each for part in parts for each in part)


@pytest.fixture
def adopted():
    return Adopted()


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return torch.optim.SGD(model.parameters(), lr=0.1)


def test_a_child_called_directly_leads_to_its_outermost_parent(adopted):
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(1, 1)]), "head": nn.Linear(1, 1)})
    not_a_parent = {"_modules": {"head": model["blocks"][0]}}
    adopted.see(not_a_parent["_modules"]["head"])
    assert adopted == [model]


def test_losses_frozen_teachers_and_copies_under_no_grad_are_left_alone(adopted):
    adopted.see(nn.CrossEntropyLoss(weight=torch.ones(2)))
    adopted.see(nn.Linear(1, 1).requires_grad_(False))
    with torch.no_grad():
        adopted.see(nn.Linear(1, 1))
    assert adopted == []


@pytest.mark.parametrize("is_profiling", [True, False])
def test_a_profile_takes_a_model_at_its_baseline_but_not_its_teacher(is_profiling):
    adopted, teacher, student = Adopted(is_profiling), nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1))
    _opt = with_gradients(student)
    with torch.no_grad():
        adopted.see(teacher)
        adopted.see(student[0])
    assert (adopted, adopted.ran_earlier) == ([student] if is_profiling else [], [])


def test_a_model_that_was_evaluated_before_it_trained_is_known_to_have_been(adopted):
    evaluated, fresh = nn.Sequential(nn.Linear(1, 1)), nn.Linear(1, 1)
    with torch.no_grad():
        adopted.see(evaluated[0])
    adopted.see(evaluated)
    adopted.see(fresh)
    assert (adopted, adopted.ran_earlier) == ([evaluated, fresh], [evaluated])


def test_a_model_that_is_unfrozen_later_is_found(adopted):
    model = nn.Linear(1, 1).requires_grad_(False)
    adopted.see(model)
    assert adopted == []
    model.requires_grad_(True)
    adopted.see(model)
    assert adopted == [model]


def test_an_optimizer_leads_to_models_that_are_never_called(adopted):
    first, second = nn.Sequential(nn.Linear(1, 1)), nn.ParameterList([torch.ones(2)])
    optimizer = with_gradients(first)
    optimizer.add_param_group(with_gradients(second).param_groups[0])
    loose = nn.Parameter(torch.ones(1))
    loose.grad = torch.ones(1)
    optimizer.add_param_group({"params": [loose]})
    adopted.finder.before_update(optimizer)
    assert set(adopted) == {first, second}


def test_a_model_that_the_script_watches_in_part_stays_the_scripts(adopted):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    adopted.foreign.append(model[0])
    adopted.see(model)
    adopted.finder.before_update(with_gradients(model))
    assert adopted == []


def test_endless_throw_away_copies_are_not_taken_but_a_lasting_model_is(adopted):
    model = nn.Linear(1, 1)
    for _ in range(200):
        adopted.see(copy.deepcopy(model))
    assert len(adopted) == MODELS_ON_SIGHT
    for _ in range(PATIENCE):
        adopted.see(model)
    assert adopted[MODELS_ON_SIGHT:] == [model]
    assert adopted.passed_over == 200 - MODELS_ON_SIGHT


def test_every_model_of_a_sweep_is_taken(adopted):
    for _ in range(200):
        adopted.see(nn.Linear(1, 1))
        adopted.updates += 5
    assert (len(adopted), adopted.passed_over) == (200, 0)


def test_a_backward_leads_to_a_model_whose_call_was_not_seen(adopted):
    model = nn.Sequential(nn.Linear(1, 1))
    adopted.finder.before_backward([model.forward(torch.ones(1))])
    assert adopted == [model]


def test_leaves_in_no_module_are_the_model(adopted):
    weight = torch.ones(1, requires_grad=True)
    adopted.finder.before_backward([weight * 2])
    assert [list(map(id, each)) for each in adopted] == [[id(weight)]]


def test_a_wrapped_model_goes_by_its_own_class():
    assert model_name(nn.DataParallel(nn.Linear(1, 1))) == "Linear"
