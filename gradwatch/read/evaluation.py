"""Tells a forward that evaluates the model from one that is part of its training."""

from __future__ import annotations

from collections.abc import Collection

from torch import is_grad_enabled, is_inference_mode_enabled, nn

from gradwatch.read.private import find

_is_forward_mode_enabled = find("_C._is_fwd_grad_enabled", lambda: True)


def is_evaluation(module: nn.Module, trained: Collection[int]) -> bool:
    """Returns whether the call of this module that is about to run evaluates it.

    `trained` has the ids of the modules that have built a graph in training mode. A teacher is not among them.
    """
    if is_grad_enabled():
        return not module.training and id(module) in trained
    # A reentrant checkpoint also runs its forward without gradients. Unlike no_grad, it turns forward-mode AD off too.
    if not _is_forward_mode_enabled() and not is_inference_mode_enabled():
        return False
    return id(module) in trained or not trained
