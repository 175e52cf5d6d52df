"""Policies for `auto_wrap_policy`. Each is asked whether to look inside a module (`recurse`), and
then whether to wrap it, given how many of its parameters are not wrapped yet."""

from collections.abc import Callable, Collection

from torch import nn
from torch.distributed.fsdp import wrap as stock

Kinds = Collection[type[nn.Module]]


def always_wrap_policy(*_args: object, **_kwargs: object) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return stock.lambda_auto_wrap_policy(module, recurse, unwrapped_params, lambda_fn)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Kinds
) -> bool:
    kinds = set(transformer_layer_cls)
    return stock.transformer_auto_wrap_policy(module, recurse, unwrapped_params, kinds)


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 10**8,
    force_leaf_modules: set[type[nn.Module]] | None = None,
    exclude_wrap_modules: set[type[nn.Module]] | None = None,
) -> bool:
    return stock.size_based_auto_wrap_policy(
        module, recurse, unwrapped_params, min_num_params, force_leaf_modules, exclude_wrap_modules
    )


def wrap_children(
    parent: nn.Module,
    policy: Callable[..., bool],
    wrap: Callable[[nn.Module], nn.Module],
    wrapper_type: type[nn.Module],
    may_wrap: Callable[[nn.Module], bool] = lambda _: True,
) -> None:
    """Applies a policy from the leaves up."""

    def ask(module: nn.Module, recurse: bool) -> bool:
        wrappers = (part for part in module.modules() if isinstance(part, wrapper_type))
        wrapped = {parameter for wrapper in wrappers for parameter in wrapper.parameters()}
        count = sum(p.numel() for p in module.parameters() if p not in wrapped)
        return policy(module=module, recurse=recurse, unwrapped_params=count)

    if not ask(parent, recurse=True):
        return
    for name, child in parent.named_children():
        if isinstance(child, wrapper_type):
            continue
        wrap_children(child, policy, wrap, wrapper_type, may_wrap)
        can_be_called = type(child).forward is not nn.Module.forward
        if can_be_called and may_wrap(child) and ask(child, recurse=False):
            setattr(parent, name, wrap(child))
