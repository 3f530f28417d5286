"""Ways to let replicas drift, and correct look-alikes. It runs those in argv, or all, and writes rankN.json."""

import contextlib
import dataclasses
import datetime
import json
import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradwatch

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_last = rank == size - 1
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def network():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    torch.manual_seed(rank)
    return net


def set_up(attach, net=None, **options):
    net = net or network()
    model = DistributedDataParallel(net, **options)
    opt = torch.optim.AdamW(net.parameters())
    attach(model, opt)
    return net, model, opt


def backward(model, opt=None):
    if opt:
        opt.zero_grad()
    loss = model(torch.randn(4, 8)).square().mean()  # the forward
    loss.backward()
    return loss.detach()


def train(model, opt, steps=100):
    for step in range(1, steps + 1):
        backward(model, opt)
        opt.step()
        yield step


def average(net):
    for weight in net.parameters():
        dist.all_reduce(weight.data.div_(size))


def prune(net, keep):
    net[0].weight, net[0].bias = nn.Parameter(net[0].weight.data[keep]), nn.Parameter(net[0].bias.data[keep])
    net[2].weight = nn.Parameter(net[2].weight.data[:, keep])


@case
def bypassed(attach):
    net, model, opt = set_up(attach)
    list(train(model.module, opt))
    return net


@case
def bypassed_with_only_the_inner_model_attached(attach):
    net = network()
    wrapper = DistributedDataParallel(net)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    attach(net, opt)
    list(train(net, opt))
    return wrapper.module


@case
def bypassed_beside_a_logged_loss(attach):
    net, model, opt = set_up(attach)
    for _ in train(model.module, opt):
        dist.all_reduce(torch.ones(1))
    return net


@case
def never_out_of_no_sync(attach):
    net, model, opt = set_up(attach)
    with model.no_sync():
        list(train(model, opt))
    dist.barrier()
    return net


@case
def mask_on_one_rank(attach):
    net, model, opt = set_up(attach)
    for step in train(model, opt):
        if is_last and step >= 50:
            net[2].weight.data[:, ::2] = 0  # the mask
    return net


@case
def mask_on_the_last_steps(attach):
    net, model, opt = set_up(attach)
    for step in train(model, opt):
        if is_last and step >= 90:
            net[2].weight.data[:, ::2] = 0
    return net


@case
def mask_after_a_probe_on_one_rank(attach):
    net, probe = network(), nn.Linear(8, 1)
    model, optimizers = DistributedDataParallel(net), [torch.optim.Adam(part.parameters()) for part in (net, probe)]
    attach([model, probe], optimizers)
    for step in train(model, optimizers[0]):
        if rank == 0 and step == 20:
            list(train(probe, optimizers[1], 5))
        if is_last and step >= 50:
            net[2].weight.data[:, ::2] = 0
    return net


@case
def mask_on_the_tenth_model(attach):
    nets = [network() for _ in range(10)]
    optimizers = [torch.optim.Adam(net.parameters()) for net in nets]
    attach(nets, optimizers)
    for net, opt in zip(nets, optimizers, strict=True):
        for step in train(DistributedDataParallel(net), opt, 60 if net is nets[-1] else 10):
            if is_last and step >= 20:
                net[2].weight.data[:, ::2] = 0
    return net


@case
def head_outside_the_wrapper(attach):
    net = network()
    model, opt = nn.Sequential(DistributedDataParallel(net[0]), *net[1:]), torch.optim.Adam(net.parameters())
    attach(model, opt)
    list(train(model, opt))
    return net


@case
def range_test_on_one_rank(attach):
    net = network()
    model, opt = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=0.01)
    attach(model, opt)
    if rank == 0:
        list(train(net, opt, 150))
        net.load_state_dict(network().state_dict())
    list(train(model, opt))
    return net


@case
def own_mask_on_each_rank(attach):
    net, model, opt = set_up(attach)
    mask = torch.rand(16, 8) < 0.5
    for _ in train(model, opt):
        net[0].weight.data.mul_(mask)
    return net


@case
def rate_on_one_rank(attach):
    net, model, opt = set_up(attach)
    for step in train(model, opt):
        if is_last and step == 30:
            opt.param_groups[0]["lr"] /= 2
    return net


@case
def state_on_one_rank(attach):
    net, model, opt = set_up(attach)
    for step in train(model, opt):
        if is_last and step == 30:
            opt.state[net[0].weight]["exp_avg_sq"].mul_(4)
    return net


@case
def weights_loaded_on_one_rank(attach):
    net = network()
    model, opt = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=0.01)
    if is_last:
        net[0].load_state_dict(nn.Linear(8, 16).state_dict())
    attach(model, opt)
    list(train(model, opt))
    return net


@case
def one_element_on_one_rank(attach):
    net, model, opt = set_up(attach)
    for step in train(model, opt):
        if is_last and step == 30:
            net[0].weight.data[3, 3] += 1e-6
    return net


@case
def update_skipped_on_one_rank(attach):
    net, model, opt = set_up(attach)
    for step in range(100):
        backward(model, opt)
        if not (is_last and step == 30):
            opt.step()
    return net


@case
def unfrozen_after_wrapping(attach):
    net = network()
    net[0].requires_grad_(False)
    _, model, opt = set_up(attach, net)
    for step in train(model, opt):
        net[0].requires_grad_(step >= 30)
    return net


@case
def pruned_by_local_scores(attach):
    net, model, opt = set_up(attach)
    list(train(model, opt, 40))
    prune(net, torch.arange(8) + rank)
    del model
    gradwatch.resync()  # the repair
    assert "replica_drift" in [finding.kind for finding in attach.watch.findings]
    list(train(DistributedDataParallel(net), opt, 40))
    return net


@case
def healthy(attach):
    net, model, opt = set_up(attach, gradient_as_bucket_view=True)
    list(train(model, opt))
    return net


@case
def healthy_pruning(attach):
    net, model, opt = set_up(attach)
    list(train(model, opt, 40))
    prune(net, torch.arange(8))
    del model
    gradwatch.resync()
    list(train(DistributedDataParallel(net), opt, 40))
    return net


@case
def healthy_mask_on_all_ranks(attach):
    net, model, opt = set_up(attach)
    for _ in train(model, opt):
        net[2].weight.data[:, ::2] = 0
    return net


@case
def healthy_accumulation_of_uneven_length(attach):
    net, model, opt = set_up(attach)
    for _ in range(60):
        with model.no_sync():
            for _ in range(1 + rank):
                backward(model)
        backward(model)
        opt.step()
        opt.zero_grad()
    return net


def local_sgd(attach, period, by_no_sync):
    net, model, opt = set_up(attach)
    with model.no_sync() if by_no_sync else contextlib.nullcontext():
        for step in train(model if by_no_sync else net, opt, 3 * period):
            dist.all_reduce(torch.ones(1))
            if step % period == 0:
                average(net)
    return net


@case
def healthy_local_sgd(attach):
    return local_sgd(attach, 70, by_no_sync=True)


@case
def healthy_local_sgd_round_the_wrapper(attach):
    return local_sgd(attach, 25, by_no_sync=False)


@case
def healthy_local_sgd_that_ends_between_averages(attach):
    net, model, opt = set_up(attach)
    with model.no_sync():
        for step in train(model, opt, 145):
            if step % 50 == 0:
                average(net)
    dist.barrier()
    return net


@case
def healthy_post_local_sgd(attach):
    net = network()
    model = DistributedDataParallel(net)
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=20)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    inner = torch.optim.SGD(net.parameters(), lr=0.01)
    opt = PostLocalSGDOptimizer(inner, PeriodicModelAverager(period=21, warmup_steps=20))
    attach(model, inner)
    list(train(model, opt, 126))
    return net


@case
def healthy_compressed_gradients(attach):
    net, model, opt = set_up(attach)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    list(train(model, opt))
    return net


@case
def healthy_gradients_averaged_by_hand(attach):
    net, _wrapper, opt = set_up(attach)
    for _ in range(100):
        backward(net, opt)
        for weight in net.parameters():
            dist.all_reduce(weight.grad)
        opt.step()
    return net


@case
def healthy_batch_norm_and_experts(attach):
    net = network().insert(1, nn.BatchNorm1d(16))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["3.weight", "3.bias"])
    _, model, opt = set_up(attach, net, broadcast_buffers=False)
    list(train(model, opt))
    return net


@case
def healthy_sharded_optimizer(attach):
    net = network()
    model, opt = DistributedDataParallel(net), ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW)
    attach(model, opt)
    list(train(model, opt))
    return net


@case
def healthy_weight_noise(attach):
    net, model, opt = set_up(attach)
    for _ in range(100):
        clean = net[0].weight.detach().clone()
        net[0].weight.data.add_(torch.randn(16, 8), alpha=0.01)
        backward(model, opt)
        net[0].weight.data.copy_(clean)
        opt.step()
    return net


@case
def healthy_best_weights_loaded_on_rank_0_at_the_end(attach):
    net, model, opt = set_up(attach)
    list(train(model, opt, 96))
    if rank == 0:
        net.load_state_dict(network().state_dict())
    return net


@case
def healthy_scores_on_one_rank(attach):
    net, model, opt = set_up(attach)
    for step in train(model, opt):
        if rank == 0 and step % 10 == 0:
            inputs = torch.ones(1, 8, requires_grad=True)
            torch.autograd.grad(net(inputs).sum(), inputs)
    return net


@case
def healthy_gan(attach):
    generator, critic = DistributedDataParallel(nn.Linear(8, 8)), DistributedDataParallel(network())
    optimizers = [torch.optim.Adam(part.parameters()) for part in (generator, critic)]
    attach([generator, critic], optimizers)
    for _ in range(60):
        backward(critic, optimizers[1])
        optimizers[1].step()
        backward(lambda noise: critic.module(generator(noise)), optimizers[0])
        optimizers[0].step()
    return critic.module


@case
def healthy_uneven_inputs_under_join(attach):
    net = network()
    model, opt = DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=0.01)
    attach(model, opt)
    for _ in range(3):
        with model.join():
            list(train(model, opt, 30 + 5 * rank))
    return net


class Attach:
    def __init__(self, is_on):
        self.is_on, self.watch, self.threads = is_on, None, []

    def __call__(self, *given):
        self.watch = gradwatch.attach(*given, on_finding=self.hear) if self.is_on else None

    def hear(self, finding):
        self.threads.append(threading.current_thread().name)


def bits(net):
    return [weight.tolist() for weight in net.parameters()]


def play(function):
    torch.manual_seed(0)
    attach = Attach(is_on=True)
    net = function(attach)
    attach.watch.detach()
    torch.manual_seed(0)
    # Only resync() can carry the state over.
    unwatched = net if "prun" in function.__name__ else function(Attach(is_on=False))
    everyone = [None] * size
    dist.all_gather_object(everyone, bits(net))
    return {
        "findings": [dataclasses.asdict(finding) | {"text": str(finding)} for finding in attach.watch.findings],
        "check": dataclasses.asdict(attach.watch.checks["replicas"]),
        "threads": attach.threads,
        "verdict": attach.watch.verdict,
        "are_equal": all(other == everyone[0] for other in everyone),
        "has_same_bits": bits(unwatched) == bits(net),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo", os.environ["MEET_AT"], datetime.timedelta(seconds=120), size, rank)
    results = {name: play(CASES[name]) for name in sys.argv[1:] or CASES}
    Path(f"rank{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
