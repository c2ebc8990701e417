"""The keys and values of an earlier pass, kept so that later tokens can attend to them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from evoscene_trainer.policy.layers import KeysValues

BATCH_AXIS = 1
TOKEN_AXIS = 3


class KVCache(NamedTuple):
    """The keys and values of all layers.

    They are two tensors and not two lists, so that cutting or joining them does not launch a
    kernel for each layer.
    """

    keys: Float[Tensor, "layer batch kv_head token head_size"]
    values: Float[Tensor, "layer batch kv_head token head_size"]

    @classmethod
    def from_layers(cls, layers: Sequence[KeysValues]) -> "KVCache":
        """Stacks the keys and values that the layers returned."""
        keys = torch.stack([layer_keys for layer_keys, _ in layers])
        values = torch.stack([layer_values for _, layer_values in layers])
        return cls(keys, values)

    @classmethod
    def concatenate(cls, parts: Sequence["KVCache"], along: Literal["batch", "token"]) -> "KVCache":
        """Joins caches, either as more samples or as more tokens of the same samples."""
        axis = BATCH_AXIS if along == "batch" else TOKEN_AXIS
        keys = torch.cat([part.keys for part in parts], axis)
        values = torch.cat([part.values for part in parts], axis)
        return cls(keys, values)

    def layers(self) -> list[KeysValues]:
        """Returns each layer's keys and values, as views."""
        return list(zip(self.keys.unbind(), self.values.unbind(), strict=True))

    def select_tokens(self, tokens: slice) -> "KVCache":
        """Returns a view of the cache that holds only these tokens."""
        return KVCache(self.keys[:, :, :, tokens], self.values[:, :, :, tokens])

    def split(self, parts: int) -> list["KVCache"]:
        """Cuts the batch into equal parts."""
        keys = self.keys.chunk(parts, dim=BATCH_AXIS)
        values = self.values.chunk(parts, dim=BATCH_AXIS)
        return list(map(KVCache, keys, values))
