"""The one choice of how a kernel is reached: directly, through autograd, or through torch.

A direct call costs about 1 µs, an `autograd.Function` about 8 and a registered op 20 to 30, so
each call takes the cheapest route that is right for it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_grad_enabled = torch.is_grad_enabled

DIRECT, AUTOGRAD, REGISTERED = range(3)


def route(tensors: Iterable[Any]) -> int:
    """The way to reach a kernel with these tensors, any of which may be None."""
    if is_compiling() or _dispatch_modes() or _functorch_active() or _jit_tracing():
        return REGISTERED
    way = DIRECT
    for tensor in tensors:
        if type(tensor) in _PLAIN_TYPES:
            # The core sees raw memory: torch must resolve lazy negation and conjugation.
            if tensor.is_neg() or tensor.is_conj() or tensor.is_meta:
                return REGISTERED
            if tensor.requires_grad and _grad_enabled():
                way = AUTOGRAD
        elif tensor is not None and hasattr(tensor, "__torch_function__"):
            return REGISTERED
    # Inside a dual level the node refuses tangents, which a direct call would drop silently.
    return AUTOGRAD if forward_ad._current_level >= 0 else way


def define_op(
    name: str,
    schema: str,
    run: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers `torch.ops.varlen.<name>`, and returns a function that routes calls to it.

    `run` allocates the results and calls the core; `fake` only allocates. `save` and `backward`
    are `setup_context` and `backward` of `torch.library.register_autograd`. Arguments are
    positional, none is written to, and only the first may be a list of tensors.
    """
    registered = torch.library.custom_op(f"varlen::{name}", run, mutates_args=(), schema=schema)
    registered.register_fake(fake)
    overload = getattr(torch.ops.varlen, name).default
    takes_list = schema.startswith("(Tensor[]")
    differentiable = run
    if backward is not None:
        _register_autograd(registered, save, backward, takes_list)
        differentiable = _autograd_node(name, run, save, backward, takes_list)

    ways = (run, differentiable, overload)
    kinds = [str(argument.type) for argument in overload._schema.arguments]
    tensors_end = max((i + 1 for i, kind in enumerate(kinds) if "Tensor" in kind), default=0)

    def call(*args: Any) -> Any:
        tensors = (*args[0], *args[1:tensors_end]) if takes_list else args[:tensors_end]
        return ways[route(tensors)](*args)

    return call


def _register_autograd(
    registered: torch.library.CustomOpDef,
    save: Callable[[Any, tuple[Any, ...], Any], None] | None,
    backward: Callable[..., Any],
    takes_list: bool,
) -> None:
    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Beside a list of tensors, torch takes any empty list for another, and wants [] for it.
        empty = [i for i, arg in enumerate(inputs) if isinstance(arg, list) and not arg]
        ctx.empty_lists = empty if takes_list else []
        if save is not None:
            save(ctx, inputs, output)

    def shaped_backward(ctx: Any, *grads: Any) -> Any:
        results = backward(ctx, *grads)
        if not ctx.empty_lists:
            return results
        return tuple([] if i in ctx.empty_lists else each for i, each in enumerate(results))

    registered.register_autograd(shaped_backward, setup_context=setup)


def _autograd_node(
    name: str,
    run: Callable[..., Any],
    save: Callable[[Any, tuple[Any, ...], Any], None] | None,
    backward: Callable[..., Any],
    takes_list: bool,
) -> Callable[..., Any]:
    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        if save is not None:
            save(ctx, args, output)
        return output

    # A Function sees only the tensors that are its own arguments, so a list is spread out.
    def forward_list(ctx: Any, count: int, *args: Any) -> Any:
        return forward(ctx, list(args[:count]), *args[count:])

    def backward_list(ctx: Any, *grads: Any) -> Any:
        listed, *rest = backward(ctx, *grads)
        return None, *listed, *rest

    node: Any = type(
        name.title().replace("_", ""),
        (torch.autograd.Function,),
        {
            "forward": staticmethod(forward_list if takes_list else forward),
            "backward": staticmethod(backward_list if takes_list else backward),
        },
    )
    apply: Callable[..., Any] = node.apply
    return (lambda listed, *rest: apply(len(listed), *listed, *rest)) if takes_list else apply
