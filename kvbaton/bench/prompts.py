"""Prompts of a wanted length, made with no tokenizer.

They are text, which every server takes and which routers that go by characters can match. Each word is so
common that, with the space before it, it is one token in the usual vocabularies.
"""

import hashlib

from kvbaton.capacity.trace import Arrival

_COMMON = """
the of and to in is that for it as was with be by on not he this are or his from at which but have an had they
you were their one all we can her has there been if more when will would who so no she other its may these
what them than some him time into only do such first new about our two up out also very any made could my most
then over after me your like people now should between well many those through where even work us must years
before how because much same good life way each own see great back under make state while man long world both
being part without still just system day use know here down number against three during little might another
get take place high never small old case found public right few water again come last go think around however
general since power house point group order form large end upon home within always often among given second
less family say early off left course far side fact hand once need set until children change help line city
almost social level open best later human name area big next head young find away four give law light look
mind body book play free show important together whole face night land door room turn keep kind five real run
read week month money story job study eye word issue car team idea friend father hour game member top
music table food
"""
WORDS = tuple(f" {word}" for word in _COMMON.split())  # one for each value of a byte


def words(count: int, seed: str) -> str:
    """The same seed gives the same words, and fewer of them are the start of more."""
    return "".join([WORDS[byte] for byte in hashlib.shake_128(seed.encode()).digest(count)])


def prompt(arrival: Arrival, number: int, block_tokens: int, salt: str, added: int = 0) -> str:
    """Prompts of one salt share the blocks that their arrivals share, and two salts share nothing.

    `number` tells the arrival from the others. `added` is how many tokens the server puts around a prompt.
    """
    left, parts = max(1, arrival.prompt_tokens - added), []
    for block in arrival.blocks:
        parts.append(words(min(left, block_tokens), f"{salt} block {block}"))
        left -= min(left, block_tokens)
    return "".join([*parts, words(left, f"{salt} request {number}")])
