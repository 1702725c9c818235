"""The tag at the start of each prompt, which keeps it out of any cache."""

from itertools import count, groupby, product, zip_longest
from operator import itemgetter
from random import Random

from macbench.workloads.sources.sizer import PromptSizer

# With no vowel, no tag can spell a word.
_PAIRS = ["".join(pair) for pair in product("BCDFGHJKLMNPQRSTVWXZ", repeat=2)]


class Openings:
    """Tags such as `TB4KD:`, unique within a trial. Each is one word, and four tokens wherever that can be arranged.

    The standard suite's bodies are sized to follow that many.
    """

    def __init__(self, sizer: PromptSizer, salt: str) -> None:
        random, pairs = Random(f"openings {salt}"), _PAIRS
        if sizer.exact:
            single = [pair for pair in pairs if sizer.count(pair) == 1 and sizer.count(f"{pair}0{pair}:") == 4]
            pairs = single if len(single) >= 32 else pairs
        # Neighbours differ in their first letter, for tokenizers that take letters one by one.
        shuffled = sorted(random.sample(pairs, len(pairs)), key=itemgetter(0))
        by_letter = [list(own) for _, own in groupby(shuffled, itemgetter(0))]
        self._firsts = [pair for row in zip_longest(*by_letter) for pair in row if pair]
        self._lasts = random.sample(pairs, len(pairs))
        self._serial = count(random.randrange(10 * len(pairs) ** 2))

    def next(self) -> str:
        rest, first = divmod(next(self._serial), len(self._firsts))
        digit, last = divmod(rest, len(self._lasts))
        return f"{self._firsts[first]}{(digit + first) % 10}{self._lasts[(last + first) % len(self._lasts)]}:"
