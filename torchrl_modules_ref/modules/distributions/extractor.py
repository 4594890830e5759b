"""The layer that turns a network's output into a normal's parameters."""

from tensordict.nn import NormalParamExtractor as NormalParamExtractor

# A borrowed name cannot carry our docstring. doctest and the API pages both find it here.
__test__ = {
    "NormalParamExtractor": """Splits the last dimension into a mean and a positive scale.

    This is tensordict's class. Any further inputs are returned as they are, after those two.

    Args:
        scale_mapping: The name of the function that makes the scale positive, as in
            :func:`~torchrl_modules_ref.modules.utils.mappings`. The default maps 0 to 1.
        scale_lb: The least scale.

    Examples:
        >>> import torch
        >>> from torchrl_modules_ref.modules import NormalParamExtractor
        >>> NormalParamExtractor("exp", scale_lb=0.5)(torch.tensor([3.0, 4.0, 1.0, -9.0]))
        (tensor([3., 4.]), tensor([2.7183, 0.5000]))
    """
}
