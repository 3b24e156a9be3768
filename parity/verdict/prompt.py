"""An engine's prompt against upstream's, as token ids."""

import itertools
import operator
from collections.abc import Sequence

from dumps.decoders.speech import AUDIO


def with_audio(prompt: list[int], expected: Sequence[int]) -> list[int]:
    """Each runtime has its own id for the places that audio fills. They are its longest run of one id."""
    if AUDIO in prompt or AUDIO not in expected:
        return prompt
    places = [n for n, token in enumerate(expected) if token == AUDIO]
    if len(prompt) != len(expected) or len({prompt[n] for n in places}) > 1:
        runs = (list(run) for _, run in itertools.groupby(range(len(prompt)), prompt.__getitem__))
        places = max(runs, key=len)
    return [AUDIO if places[0] <= n <= places[-1] else token for n, token in enumerate(prompt)]


def difference(prompt: Sequence[int], expected: Sequence[int]) -> str:
    def spelled(ids: Sequence[int]) -> str:
        runs = ((token, len(list(run))) for token, run in itertools.groupby(ids))
        spans = ([f"{n} rows of audio"] if token == AUDIO else [str(token)] * n for token, n in runs)
        words = [word for span in spans for word in span]
        return "[" + ", ".join(words[:12] + (["..."] if words[12:] else [])) + "]"

    same = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, prompt, expected)))
    while same and expected[same - 1] == AUDIO:
        same -= 1
    return f"from place {same} on, the engine's token ids are {spelled(prompt[same:])}, and upstream's {spelled(expected[same:])}"
