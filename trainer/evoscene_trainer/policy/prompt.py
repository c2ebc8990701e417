"""Turns instructions into token ids, in LingBot-VLA's format. A prompt is never cut."""

import math
from collections.abc import Iterable, Sequence
from itertools import batched

import numpy as np
from jaxtyping import Bool, Int
from tokenizers import Tokenizer, models, pre_tokenizers

START = "<bos>"  # Ordinary text, not a special token.
LENGTH_STEP = 16  # Padding changes no result, and attention kernels are faster on such multiples.
PROMPTS_PER_BATCH = 4096


def format_prompt(instruction: str) -> str:
    """Puts the start mark before an instruction and a line break after it, unless it has them."""
    return START + instruction.removeprefix(START).removesuffix("\n") + "\n"


def parse_tokenizer(description: str) -> Tokenizer:
    """Makes a tokenizer from the text of a `tokenizer.json`, with its length limit switched off."""
    tokenizer = Tokenizer.from_str(description)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """Makes a tokenizer with one token for each UTF-8 byte.

    It reads any language and needs no download, which suits a model that starts from nothing.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def padded_length(tokenizer: Tokenizer, instructions: Iterable[str]) -> int:
    """Returns the length that `encode_prompts` would pad these instructions to."""
    longest = 0
    for prompts in batched(map(format_prompt, instructions), PROMPTS_PER_BATCH):
        encodings = tokenizer.encode_batch_fast(prompts, add_special_tokens=False)
        longest = max(longest, *map(len, encodings))
    return _round_up(longest)


def encode_prompts(
    tokenizer: Tokenizer, instructions: Sequence[str], at_least: int = 0
) -> tuple[Int[np.ndarray, "batch token"], Bool[np.ndarray, "batch token"]]:
    """Returns the token ids, padded on the right, and a mask that marks the real tokens."""
    ids_by_text = {}
    for text in set(instructions):
        ids_by_text[text] = tokenizer.encode(format_prompt(text), add_special_tokens=False).ids
    rows = [ids_by_text[text] for text in instructions]

    lengths = np.array([len(row) for row in rows])
    width = max(at_least, _round_up(int(lengths.max())))
    token_mask = np.arange(width) < lengths[:, None]
    input_ids = np.zeros(token_mask.shape, np.int64)
    input_ids[token_mask] = np.concatenate(rows)
    return input_ids, token_mask


def _round_up(length: int) -> int:
    return math.ceil(length / LENGTH_STEP) * LENGTH_STEP
