"""Checks what `attach()` was given, and starts an agent on it."""

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradwatch.config import Settings
from gradwatch.core import ended_watches
from gradwatch.core.agent import Agent, agents
from gradwatch.patches import hooks
from gradwatch.read.modules import model_name, named_modules, unwrap_compiled
from gradwatch.read.tensors import is_tensor
from gradwatch.sinks import outbox

# An optimizer is looked for under this many wrappers.
_MOST_WRAPPERS = 4

Tensors = dict[str, Tensor] | list[Tensor]


def start(model: object, opt: object, settings: Settings) -> Agent:
    if settings.checks_notify and (problem := outbox.problem_with(settings.notify)):
        raise ValueError(f"notify cannot be used: {problem}")
    tensors = _tensors(model)
    models = [] if isinstance(model, dict) and tensors else _models(model)
    if not models and not tensors:
        raise ValueError("model must be a torch.nn.Module or a list of them, not an empty list")
    optimizers = _optimizers(opt)
    givers = _take_from_earlier_watches(models, tensors)
    ended_watches.close_endpoints()
    agent = Agent(settings, model_name(models[0]) if models else "tensors")
    agent.run.profiler.peaks.missed_first_forwards = any(old.saw_only_a_baseline for old in givers)
    try:
        agent.add_models(*models)
        if tensors:
            agent.add_tensors(tensors, declared=True)
        for optimizer in optimizers:
            agent.add_optimizer(optimizer)
    except BaseException:
        agent.close()
        raise
    return agent


def _take_from_earlier_watches(models: list[nn.Module], tensors: Tensors) -> list[Agent]:
    """Has other watches give these up, and returns those that gave up a model. One that is left with nothing ends."""
    givers = []
    for model in models:
        watchers = {hooks.watcher_of(module) for _, module in named_modules(model)}
        for old in agents():
            if old.recorder in watchers:
                old.give_up(model)
                givers.append(old)
    for old in agents():
        old.give_up_tensors(_unnamed(tensors))
        old.close_if_empty()
    return givers


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _tensors(given: object) -> Tensors:
    """Returns the tensors that were given in a model's place: one, a list, or a dict by name."""
    tensors: Tensors
    if isinstance(given, dict):
        named = {str(name): value for name, value in given.items() if is_tensor(value)}
        tensors = named if len(named) == len(given) else {}
    else:
        tensors = [item for item in _listed(given) if is_tensor(item)]
    are_leaves = all(tensor.is_leaf for tensor in _unnamed(tensors))
    any_trains = any(tensor.requires_grad for tensor in _unnamed(tensors))
    if tensors and not (are_leaves and any_trains):
        raise ValueError("tensors in a model's place must be the leaves that train, with requires_grad=True")
    return tensors


def _unnamed(tensors: Tensors) -> list[Tensor]:
    return list(tensors.values()) if isinstance(tensors, dict) else tensors


def _models(given: object) -> list[nn.Module]:
    models = []
    for item in _listed(given):
        if isinstance(item, nn.Module):
            models.append(unwrap_compiled(item))
        elif not is_tensor(item):
            hint = "; the model comes first" if isinstance(item, Optimizer) else ""
            raise TypeError(f"model must be a torch.nn.Module or a list of them, not {_describe(item)}{hint}")
    return models


def _optimizers(given: object) -> list[Optimizer]:
    if given is None:
        return []
    unwrapped = map(_torch_optimizer, _listed(given))
    return [optimizer for optimizer in unwrapped if optimizer is not None]


def _torch_optimizer(given: object) -> Optimizer | None:
    """Returns the torch optimizer, from under any wrapper of Accelerate, Lightning, DeepSpeed or Megatron.

    Returns None for a class that is not torch's, such as fastai's. Its updates are seen in the weights instead.
    """
    optimizer = given
    for _ in range(_MOST_WRAPPERS):
        inner = getattr(optimizer, "optimizer", None)
        if inner is None or isinstance(optimizer, LRScheduler) or "_optimizer_step_pre_hooks" in vars(optimizer):
            break
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        if not isinstance(given, type) and all(callable(getattr(given, name, None)) for name in ("step", "zero_grad")):
            return None
        raise TypeError(f"opt must be a torch.optim.Optimizer or a list of them, not {_describe(given)}")
    return optimizer


def _describe(given: object) -> str:
    return f"the class {given.__name__}" if isinstance(given, type) else type(given).__name__
