"""Checks what `attach()` was given, and starts an agent on it."""

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradwatch.config import Settings
from gradwatch.core.agent import Agent, agents, wait_for_closing
from gradwatch.probes import hooks
from gradwatch.probes.models import model_name, named_modules, unwrap_compiled


def start(model: object, opt: object, settings: Settings) -> Agent:
    models = [unwrap_compiled(_model(each)) for each in _listed(model)]
    if not models:
        raise ValueError("model must be a torch.nn.Module or a list of them, not an empty list")
    optimizers = [] if opt is None else [_optimizer(each) for each in _listed(opt)]
    for each in models:
        watchers = {hooks.watcher_of(module) for _, module in named_modules(each)}
        for old in agents():
            if old.path in watchers:
                old.give_up(each)
    for old in agents():
        old.close_if_empty()
    # A server that is about to close must not be shared, since it has the old watch's address and token.
    wait_for_closing()
    agent = Agent(settings, model_name(models[0]))
    try:
        agent.add_models(*models)
        for optimizer in optimizers:
            agent.add_optimizer(optimizer)
    except BaseException:
        agent.close()
        raise
    return agent


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _model(given: object) -> nn.Module:
    if isinstance(given, nn.Module):
        return given
    hint = "; the model comes first" if isinstance(given, Optimizer) else ""
    raise TypeError(f"model must be a torch.nn.Module or a list of them, not {_describe(given)}{hint}")


def _optimizer(given: object) -> Optimizer:
    """Accelerate, Lightning, DeepSpeed and Megatron wrap the optimizer whose step can be seen."""
    optimizer = given
    for _ in range(4):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None or isinstance(optimizer, LRScheduler) or "_optimizer_step_pre_hooks" in vars(optimizer):
            break
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"opt must be a torch.optim.Optimizer or a list of them, not {_describe(given)}")
    return optimizer


def _describe(given: object) -> str:
    return f"the class {given.__name__}" if isinstance(given, type) else type(given).__name__
