"""What a runtime of text models does before its graph and after it: tokenizing, and normalising an embedding."""

from collections.abc import Collection, Sequence
from functools import partial

from parity.engines.llama_text import LlamaText
from parity.errors import EngineCrash
from parity.inputs.kinds import Texts
from parity.progress import waiting
from parity.subjects.transformers import TransformersReference
from parity.tokens import runtime
from parity.verdict.account import CLAIMS
from parity.verdict.result import Case, Problem, crashed, unjudged
from parity.verdict.scope import TOKENS

_NORMALISATION = "normalisation"


def tokens_case(
    engine: LlamaText, reference: TransformersReference, texts: Sequence[str], allow: Collection[str]
) -> Case:
    if not reference.tokenizer:
        why = f"{reference.checkpoint.label} has no tokenizer. Add its files, or pass --leave-out tokens."
        return unjudged(TOKENS, why)
    assert engine.task.file
    metadata = engine.task.file.format.open(engine.task.path).metadata
    try:
        with waiting("comparing tokens"), engine.tokenizer() as child:
            special, ends = child.call("special")
            found = runtime.Runtime(partial(child.call, "ids"), special, ends, metadata)
            return runtime.judged(found, reference.tokenizer, texts, allow, not reference.pools)
    except EngineCrash as crash:
        return crashed(TOKENS, crash)


def normalisation_cases(engine: LlamaText, reference: TransformersReference) -> list[Case]:
    if not (reference.model.pooling and reference.model.pooling[1]):
        return []
    try:
        right = engine.normalises_rightly(Texts.bundled())
    except EngineCrash as crash:
        return [crashed(_NORMALISATION, crash)]
    if right is None:
        return [
            unjudged(
                _NORMALISATION,
                "upstream normalises its embedding, which llama-embedding does. Put that on PATH.",
            )
        ]
    case = Case(
        _NORMALISATION,
        minor=True,
        lead="llama-embedding scales the result to length 1, as upstream does" if right else None,
    )
    case.problems += (
        []
        if right
        else [Problem(_NORMALISATION, "llama-embedding does not print its result scaled to length 1")]
    )
    for claim in CLAIMS:
        case.account.enter(claim, "it was printed both ways")
    return [case]
