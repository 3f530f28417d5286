import copy

import pytest
import torch
from torch import nn

from gradwatch.launch.find_models import MODELS_ON_SIGHT, PATIENCE, ModelFinder
from gradwatch.probes.models import model_name


class Adopted(list):
    """The models that a finder chose, in a process where the script itself watches `foreign`."""

    def __init__(self):
        self.foreign = []
        self.see = ModelFinder(self.append, self._is_watched).see

    def _is_watched(self, module):
        return any(module is each for model in (*self, *self.foreign) for each in model.modules())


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


def test_a_model_that_is_unfrozen_later_is_found(adopted):
    model = nn.Linear(1, 1).requires_grad_(False)
    adopted.see(model)
    model.requires_grad_(True)
    for _ in range(PATIENCE):
        adopted.see(model)
    assert adopted == [model]


def test_an_optimizer_leads_to_models_that_are_never_called(adopted):
    first, second = nn.Sequential(nn.Linear(1, 1)), nn.ParameterList([torch.ones(2)])
    optimizer = with_gradients(first)
    optimizer.add_param_group(with_gradients(second).param_groups[0])
    loose = nn.Parameter(torch.ones(1))
    loose.grad = torch.ones(1)
    optimizer.add_param_group({"params": [loose]})
    adopted.see(optimizer)
    assert adopted == [first, second]


def test_a_model_that_the_script_watches_in_part_stays_the_scripts(adopted):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    adopted.foreign.append(model[0])
    adopted.see(model)
    adopted.see(with_gradients(model))
    assert adopted == []


def test_endless_throw_away_copies_are_not_taken_but_a_lasting_model_is(adopted):
    model = nn.Linear(1, 1)
    for _ in range(200):
        adopted.see(copy.deepcopy(model))
    assert len(adopted) == MODELS_ON_SIGHT
    for _ in range(PATIENCE):
        adopted.see(model)
    assert adopted[MODELS_ON_SIGHT:] == [model]


def test_a_wrapped_model_goes_by_its_own_class():
    assert model_name(nn.DataParallel(nn.Linear(1, 1))) == "Linear"
