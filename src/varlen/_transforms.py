"""Any op under `torch.func` and forward-mode autograd, from its backward formula alone.

A registered op cannot serve there: `torch.func.grad` refuses it, and forward mode takes its
tangent for zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

Function = Callable[..., Any]


def transformable(
    name: str, overload: Function, save: Function | None, backward: Function | None
) -> Function:
    """`overload` as a function that every transform takes. The arguments are `define_op`'s."""

    # A Function sees only the tensors that are its own arguments, so a list is spread out.
    # `count` is its length, or None if the op takes no list.
    def gathered(count: int | None, *flat: Any) -> tuple[Any, ...]:
        return flat if count is None else (list(flat[:count]), *flat[count:])

    def forward(*flat: Any) -> Any:
        results = overload(*gathered(*flat))
        return tuple(results) if isinstance(results, list) else results

    def setup_context(ctx: Any, flat: tuple[Any, ...], results: Any) -> None:
        ctx.constants = [None if isinstance(each, Tensor) else each for each in flat]
        ctx.places = [place for place, each in enumerate(flat) if isinstance(each, Tensor)]
        if save is not None:
            save(ctx, gathered(*flat), results)
        ctx.save_for_forward(*(flat[place] for place in ctx.places))

    def flat_backward(ctx: Any, *grads: Any) -> Any:
        if backward is None:
            raise NotImplementedError(f"{name} has no derivative")
        first, *rest = backward(ctx, *grads)
        return None, *([first] if ctx.constants[0] is None else first), *rest

    def jvp(ctx: Any, *tangents: Any) -> Any:
        if backward is None:
            raise NotImplementedError(f"{name} has no derivative")
        flat = list(ctx.constants)
        # torch turns forward mode off here, which would hide this call from an outer jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
                flat[place] = forward_ad.unpack_dual(tensor).primal
            return _pushed_forward(node.apply, flat, tangents)

    node: Any = type(
        name.title().replace("_", ""),
        (torch.autograd.Function,),
        {
            "forward": staticmethod(forward),
            "setup_context": staticmethod(setup_context),
            "backward": staticmethod(flat_backward),
            "jvp": staticmethod(jvp),
            "vmap": staticmethod(
                lambda info, dims, *flat: _one_by_one(node.apply, info.batch_size, dims, flat)
            ),
        },
    )

    def call(first: Any, *rest: Any) -> Any:
        active = {transform.key() for transform in get_interpreter_stack() or ()}
        if TransformType.Functionalize in active and TransformType.Jvp not in active:
            return overload(first, *rest)  # It takes no Function.
        if isinstance(first, list) and any(isinstance(each, Tensor) for each in first):
            return node.apply(len(first), *first, *rest)
        return node.apply(None, first, *rest)

    # Else a compiled caller's compiler would take up the frames of the rules above.
    return torch._disable_dynamo(call)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _pushed_forward(function: Function, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The results' tangents. A backward pass is linear, so its own backward pass gives them."""
    moving = [place for place, tangent in enumerate(tangents) if _is_inexact(tangent)]
    differentiable: list[bool] = []

    def of_moving(*values: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(moving, values, strict=True))
        results = function(*(given.get(place, arg) for place, arg in enumerate(args)))
        results = (results,) if isinstance(results, Tensor) else results
        differentiable.extend(result.requires_grad for result in results)
        return tuple(result for result in results if result.requires_grad)

    results, pull = torch.func.vjp(of_moving, *(args[place] for place in moving))[:2]
    push = torch.func.vjp(pull, tuple(map(torch.zeros_like, results)))[1]
    pushed = iter(push(tuple(tangents[place] for place in moving))[0])
    found = tuple(next(pushed) if has_one else None for has_one in differentiable)
    return found if len(found) > 1 else found[0]


def _one_by_one(
    function: Function, count: int, dims: Sequence[Any], args: Sequence[Any]
) -> tuple[Any, int]:
    """vmap as a loop. An empty batch gets one call on zeros, for the results' shapes."""

    def entries(arg: Any, dim: Any) -> Sequence[Any]:
        if not isinstance(dim, int):
            return [arg] * max(count, 1)
        return arg.unbind(dim) if count else [arg.sum(dim, dtype=arg.dtype)]  # type: ignore[no-any-return]

    results = [function(*each) for each in zip(*map(entries, args, dims), strict=True)]
    with torch._C._DisableAutocast():
        if isinstance(results[0], Tensor):
            return torch.stack(results)[:count], 0
        return tuple(torch.stack(each)[:count] for each in zip(*results, strict=True)), 0
