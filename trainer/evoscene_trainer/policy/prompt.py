"""From instructions to token ids, in LingBot-VLA's format. A prompt is never cut."""

from collections.abc import Iterable, Sequence
from itertools import batched

import numpy as np
from jaxtyping import Bool, Int
from tokenizers import Tokenizer, models, pre_tokenizers

START = "<bos>"  # Ordinary text, not a special token.
LENGTH_STEP = 16  # Padding changes no result, and attention kernels are faster on such multiples.


def prompt(instruction: str) -> str:
    return START + instruction.removeprefix(START).removesuffix("\n") + "\n"


def parse_tokenizer(description: str) -> Tokenizer:
    """From the text of a `tokenizer.json`, whose own length limit is switched off."""
    tokenizer = Tokenizer.from_str(description)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """One token per UTF-8 byte: any language and no download, for a model that starts from nothing."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def padded_length(tokenizer: Tokenizer, instructions: Iterable[str]) -> int:
    """What `encode_prompts` would pad them to."""
    longest = 0
    for texts in batched(map(prompt, instructions), 4096):
        longest = max(longest, *map(len, tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
    return _rounded_up(longest)


def encode_prompts(
    tokenizer: Tokenizer, instructions: Sequence[str], at_least: int = 0
) -> tuple[Int[np.ndarray, "batch word"], Bool[np.ndarray, "batch word"]]:
    """The ids, padded on the right, and which of them are real."""
    ids = {text: tokenizer.encode(prompt(text), add_special_tokens=False).ids for text in set(instructions)}
    lengths = np.array([len(ids[text]) for text in instructions])
    real = np.arange(max(at_least, _rounded_up(int(lengths.max())))) < lengths[:, None]
    input_ids = np.zeros(real.shape, np.int64)
    input_ids[real] = np.concatenate([ids[text] for text in instructions])
    return input_ids, real


def _rounded_up(length: int) -> int:
    return length + -length % LENGTH_STEP
