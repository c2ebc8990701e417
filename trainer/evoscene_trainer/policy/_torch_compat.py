"""The private parts of PyTorch that the trainer uses. Check this file first after upgrading PyTorch.

The `tree_` functions walk over tensors that are nested in tuples, lists and dicts. PyTorch 2.16 has no public
equivalent.
"""

from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
