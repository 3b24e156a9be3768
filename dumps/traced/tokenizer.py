"""Upstream's own tokenizer, with what a checkpoint says of its special tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

Conversation = Sequence[Mapping[str, str]]


@dataclass
class Tokenizer:
    own: Any  # of transformers
    configs: Sequence[Mapping[str, Any]] = field(default_factory=list)  # which may name special tokens too

    def ids(self, text: str, around: bool = True) -> list[int]:
        """With `around`, also the tokens that it puts before and after every text."""
        return list(self.own(text, add_special_tokens=around, verbose=False)["input_ids"])

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.vocabulary.get(each, "?") for each in ids]

    @cached_property
    def vocabulary(self) -> dict[int, str]:
        return {id: token for token, id in self.own.get_vocab().items()}

    @cached_property
    def added(self) -> set[int]:
        return set(self.own.added_tokens_decoder)

    @cached_property
    def merges(self) -> list[list[str]] | None:
        backend = getattr(self.own, "backend_tokenizer", None)
        merges = json.loads(backend.to_str())["model"].get("merges") if backend else None
        return merges and [each.split(" ") if isinstance(each, str) else each for each in merges]

    def special(self, role: str) -> list[int]:
        """Every id that upstream has for bos, eos or pad. An encoder starts and ends with cls and sep."""
        names = [role, *{"bos": ["cls"], "eos": ["sep"]}.get(role, [])]
        found = [getattr(self.own, f"{name}_token_id", None) for name in names]
        found += [each.get(f"{role}_token_id") for each in self.configs]
        listed = (each if isinstance(each, list) else [each] for each in found)
        return list(dict.fromkeys(id for ids in listed for id in ids if isinstance(id, int) and id >= 0))

    @property
    def ends(self) -> list[int]:
        """Those at which it stops generating."""
        stated: Any = next(filter(None, (each.get("eos_token_id") for each in self.configs)), [])
        return stated if isinstance(stated, list) else [stated]

    @property
    def template(self) -> str | None:
        found = self.own.chat_template
        return found.get("default") if isinstance(found, dict) else found

    def chat(self, conversation: Conversation, template: str | None = None) -> str:
        """The text that a template makes of it, in transformers' sandbox; or why it makes none."""
        try:
            how = {"tokenize": False, "add_generation_prompt": conversation[-1]["role"] == "user"}
            return str(self.own.apply_chat_template(list(conversation), chat_template=template, **how))
        except Exception as error:  # a template may raise anything
            return f"(refused: {error})"
