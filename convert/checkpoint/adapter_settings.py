"""An adapter's config: which kinds can be merged, and at what scale."""

import math
import re
from collections.abc import Mapping

from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import LazyTensor
from convert.checkpoint.settings import Known, Settings
from convert.errors import ConvertError

FILE = "adapter_config.json"
METHODS = ("LORA", "ADALORA")
# Of PEFT's LoraConfig and AdaLoraConfig. Any other setting that is turned on is a variant, and is refused.
KNOWN = Known(
    used="peft_type base_model_name_or_path revision r rank_pattern lora_alpha alpha_pattern use_rslora use_dora "
    "lora_bias init_lora_weights init_r modules_to_save ensure_weight_tying",
    # The saved tensors show what was targeted; the rest steers training, or the initial values.
    harmless="target_modules exclude_modules layers_to_transform layers_pattern bias task_type auto_mapping "
    "peft_version inference_mode lora_dropout megatron_core qalora_group_size runtime_config eva_config "
    "loftq_config corda_config astra_config lora_ga_config "
    "target_r tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step freeze_lora",
)
_KEEPS_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_REWRITES_THE_BASE = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}
_MERGE = "Merge it with PEFT's merge_and_unload(), save the model, and pass that."
_VARIANTS = {
    "alora_invocation_tokens": "aLoRA acts only after those tokens, so no merged weights equal it. Use plain LoRA."
}


def refuse_other_methods(checkpoint: Checkpoint, *, alone: bool) -> None:
    """A config that was left beside merged weights says nothing of them."""
    saved = checkpoint.saved.tensors if checkpoint.saved else ()
    if alone or any(re.search(r"\.(base_layer|original_module)\.", name) for name in saved):
        settings = Settings.of(checkpoint, FILE)
        if settings.values.get("peft_type") not in (None, *METHODS):
            raise settings.refuse(
                "peft_type", f"only {' and '.join(METHODS)} adapters are merged here. {_MERGE}"
            )
        _refuse_variants(settings, alone=alone)


def _refuse_variants(settings: Settings, *, alone: bool) -> None:
    known = KNOWN.names
    for key, value in settings.values.items():
        if value and key not in known:
            raise settings.refuse(key, _VARIANTS.get(key, f"that kind of LoRA is not merged here. {_MERGE}"))
    start = settings.values.get("init_lora_weights")
    # Weights that were saved with the factors are already rewritten.
    if alone and start not in _KEEPS_THE_BASE:
        name = _REWRITES_THE_BASE.get(str(start).lower().partition("_niter")[0], "that method")
        raise settings.refuse(
            "init_lora_weights",
            f"{name} also changes the base's weights, and the adapter lacks that change. {_MERGE}",
        )


class AdapterSettings:
    def __init__(self, checkpoint: Checkpoint, *, alone: bool) -> None:
        self._default_alpha = None
        if checkpoint.side_file(FILE):
            self._settings = Settings.of(checkpoint, FILE)
        elif "llm_conf" in checkpoint.config:
            llm = Settings.of(checkpoint).section("llm_conf")
            if not llm.values.get("use_lora"):
                raise llm.refuse(
                    "use_lora", "it holds LoRA factors, which funasr would then ignore. Set it to true."
                )
            self._settings, self._default_alpha = llm.section("lora_conf"), 32.0
        else:
            raise ConvertError(
                f"{checkpoint.label} holds LoRA factors but no {FILE}, so their scale is unknown. "
                "Put that file beside the weights."
            )
        _refuse_variants(self._settings, alone=alone)

    def scale(self, module: str, parts: Mapping[str, LazyTensor]) -> float:
        """`module` is named as the adapter names it, since that is what its patterns match."""
        settings, adaptive = self._settings, "E" in parts
        for key, part in (("use_dora", "magnitude_vector"), ("lora_bias", "B.bias")):
            if settings.values.get(key) not in (None, part in parts) and "embedding_A" not in parts:
                raise settings.refuse(
                    key, f"the factors of {module} say otherwise. Use the adapter's own config."
                )
        if adaptive != (settings.values.get("peft_type") == "ADALORA"):
            raise settings.refuse(
                "peft_type", f"the factors of {module} say otherwise. Use the adapter's own config."
            )
        if adaptive:  # pruning leaves the divisor as it was at the start
            return settings.number("lora_alpha") / (settings.size("init_r") + 1e-5)
        factor = parts.get("A") or parts.get("embedding_A")
        rank = max(factor.shape[0], 1) if factor and factor.shape else 1
        section, key = self._setting(module, "rank_pattern", "r")
        if factor and section.values.get(key) is not None:
            section.size(key, rank)
        section, key = self._setting(module, "alpha_pattern", "lora_alpha")
        alpha = section.number(key, default=self._default_alpha)
        return alpha / (math.sqrt(rank) if settings.values.get("use_rslora") else rank)

    def _setting(self, module: str, patterns: str, key: str) -> tuple[Settings, str]:
        """Where this module's value is: under the first of the `patterns` that matches, else under `key`."""
        section = self._settings.section(patterns)
        for pattern in section.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return section, pattern
            except re.error as error:
                raise self._settings.refuse(
                    patterns, f"{pattern!r} is no regular expression. Correct it."
                ) from error
        return self._settings, key
