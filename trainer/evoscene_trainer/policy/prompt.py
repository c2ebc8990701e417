"""From instructions to token ids, in LingBot-VLA's format. A prompt is never cut."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int
from tokenizers import Tokenizer, models, pre_tokenizers

START = "<bos>"  # Ordinary text, not a special token.
LENGTH_STEP = 16  # Padding changes no result; rounding the length up keeps the compiled shapes few.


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


def encode_prompts(
    tokenizer: Tokenizer, instructions: Sequence[str]
) -> tuple[Int[np.ndarray, "batch word"], Bool[np.ndarray, "batch word"]]:
    """The ids, padded on the right, and which of them are real."""
    ids = {text: tokenizer.encode(prompt(text), add_special_tokens=False).ids for text in set(instructions)}
    lengths = np.array([len(ids[text]) for text in instructions])
    real = np.arange(lengths.max() + -lengths.max() % LENGTH_STEP) < lengths[:, None]
    words = np.zeros(real.shape, np.int64)
    words[real] = np.concatenate([ids[text] for text in instructions])
    return words, real
