"""Any surgery, mended by resync() with no indices, against a twin whose state and average are cut by hand."""

import copy
import io

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import gradwatch
from tests.kit import alarms
from tests.support import cases

WIDTH = 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, WIDTH)
        self.blocks = nn.Sequential(*(block() for _ in range(3)))
        self.head = nn.Linear(WIDTH, 16, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens)))


def block():
    return nn.Sequential(nn.Linear(WIDTH, 10), nn.Tanh(), nn.Linear(10, WIDTH))


class Job:
    """With `by_hand`, each piece of surgery also mends the optimizer's state and the average."""

    def __init__(self, make, by_hand):
        torch.manual_seed(0)
        self.make, self.by_hand, self.model = make, by_hand, Net()
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.build()

    def build(self):
        self.opt = self.make(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.opt, lambda index: 0.99**index)

    def train(self, steps):
        torch.manual_seed(steps)
        for _ in range(steps):
            tokens = torch.randint(4, (8,))
            self.opt.zero_grad()
            self.loss = nn.functional.cross_entropy(self.model(tokens), tokens)
            self.loss.backward()
            self.opt.step()
            self.schedule.step()
            for average, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
                average.lerp_(weight.detach(), 0.2)

    def cut(self, layers, key, dim, keep, grown, in_place):
        old = self.model.get_submodule(layers[0])._parameters[key]
        shape = (*old.shape[:dim], grown, *old.shape[dim + 1 :])
        fresh = torch.randn(shape) / 4

        def moved(values, new_rows):
            return torch.cat([values.detach().index_select(dim, keep), new_rows], dim)

        new = old if in_place and not self.by_hand else nn.Parameter(moved(old, fresh))
        if new is old:
            old.data = moved(old, fresh)
        self.put(self.model, layers, key, new)
        if self.by_hand:
            state = self.opt.state.pop(old, {})
            self.opt.state[new] = {k: moved(v, torch.zeros(shape)) if v.dim() else v for k, v in state.items()}
            average = self.average.get_submodule(layers[0])._parameters[key]
            self.put(self.average, layers, key, nn.Parameter(moved(average, fresh), False))

    def put(self, model, layers, key, tensor):
        for layer in layers:
            setattr(model.get_submodule(layer), key, tensor)

    def operate(self, what, seed):
        torch.manual_seed(seed)
        model, in_place = self.model, seed % 2
        both = [model, self.average] if self.by_hand else [model]
        place, is_tied = seed % len(model.blocks), model.head.weight is model.table.weight
        if what in ("prune", "grow", "shuffle", "empty"):
            units = len(model.blocks[place][0].bias)
            keep = {"prune": torch.randperm(units)[: units * 3 // 4], "grow": torch.arange(units)}.get(what)
            keep = torch.randperm(units)[: units * (what == "shuffle")] if keep is None else keep
            for layer, key, dim in ((0, "weight", 0), (0, "bias", 0), (2, "weight", 1)):
                way = in_place and what != "shuffle"
                self.cut([f"blocks.{place}.{layer}"], key, dim, keep, 3 * (what == "grow"), way)
        elif what == "vocabulary" and (words := len(model.table.weight)) > 5:
            keep = torch.randperm(words)[:-2]
            for layers in [["table", "head"]] if is_tied else [["table"], ["head"]]:
                self.cut(layers, "weight", 0, keep, 0, in_place)
        elif what == "untie" and is_tied:
            for each in both:
                each.head.weight = nn.Parameter(each.table.weight.detach().clone(), each is model)
            if self.by_hand:
                self.opt.state[model.head.weight] = copy.deepcopy(self.opt.state[model.table.weight])
        elif what == "tie":
            for each in both:
                each.head.weight = each.table.weight
        elif what == "insert":
            new = block()
            for each in both:
                each.blocks.insert(place, new if each is model else copy.deepcopy(new).requires_grad_(False))
        elif what == "remove" and len(model.blocks) > 1:
            for each in both:
                del each.blocks[place]
        elif what == "reorder":
            for each in both:
                each.blocks[0], each.blocks[place] = each.blocks[place], each.blocks[0]
        if self.by_hand:
            self.opt.param_groups[0]["params"][:] = live = list(model.parameters())
            for gone in [key for key in self.opt.state if not any(key is each for each in live)]:
                del self.opt.state[gone]

    def resume(self):
        torch.save([self.opt.state_dict(), self.schedule.state_dict()], file := io.BytesIO())
        file.seek(0)
        self.build()
        for each, saved in zip((self.opt, self.schedule), torch.load(file, weights_only=True), strict=True):
            each.load_state_dict(saved)

    def bits(self):
        return [[each.tolist() for each in model.parameters()] for model in (self.model, self.average)]


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, amsgrad=True),
}
SURGERY = ["prune", "grow", "shuffle", "empty", "vocabulary", "untie", "tie", "insert", "remove", "reorder"]
ROUND = st.tuples(
    st.lists(st.tuples(st.sampled_from(SURGERY), st.integers(0, 999)), min_size=1, max_size=3), st.booleans()
)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@settings(
    max_examples=cases(10, 30), deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(rounds=st.lists(ROUND, min_size=1, max_size=3))
def test_the_next_steps_equal_those_of_a_twin_that_was_cut_by_hand(make, rounds):
    job, twin = Job(make, by_hand=False), Job(make, by_hand=True)
    with gradwatch.attach(job.model, job.opt) as watch:
        for each in (job, twin):
            each.train(3)
        for operations, resumes in rounds:
            for operation in operations:
                job.operate(*operation)
                twin.operate(*operation)
            done = watch.resync(copies=[job.average])
            assert not (done.left_out or done.never_held), done
            assert not watch.resync(copies=[job.average])
            # One piece of surgery is never in doubt. After several, the twin gives up what the repair says that it has.
            # Late in its training, Adam cannot take new rows.
            is_late = operations[0][0] == "grow" and job.schedule.last_epoch > 30 and make is OPTIMIZERS["AdamW"]
            assert len(operations) > 1 or bool(done.state_reset) <= is_late, done
            for name in (*done.state_reset, *done.added):
                twin.opt.state.pop(twin.model.get_parameter(name), None)
            for name in (*done.copies_reset, *done.state_reset):
                twin.average.get_parameter(name).copy_(job.average.get_parameter(name))
            for each in (job, twin):
                if resumes:
                    each.resume()
                each.train(20)
            assert job.bits() == twin.bits(), done
        assert {found.kind for found in alarms(watch)} <= {"untied_parameter"}
