"""Judge small seeded models of many families on the llama.cpp on PATH, converted by llama.cpp's own script.

python scripts/llama_families.py LLAMA_CPP_SOURCE FOLDER [FAMILY...]

Models and files that are in FOLDER already are used again. The table in docs/results/llama-cpp.md is this script's output.
"""

import argparse
import io
import subprocess
import sys
from pathlib import Path

import sentencepiece
import torch
import transformers

import parity
from parity.tokens.texts import TEXTS

TOKENIZER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct"  # the converter refuses a byte-level one that it does not know
)
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}
GROUPED = {"num_key_value_heads": 1}
WINDOWED = GROUPED | {"head_dim": 32, "sliding_window": 48, "query_pre_attn_scalar": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_experts": 4}
SCALED = {"rope_theta": 1e5, "factor": 4.0, "original_max_position_embeddings": 256}
LONG = {"short_factor": [1.0] * 16, "long_factor": [1 + n / 4 for n in range(16)], "rope_theta": 1e4}
FAMILIES = {
    "llama": GROUPED
    | {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen3": GROUPED
    | {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}},
    "qwen3_moe": GROUPED
    | EXPERTS
    | {"head_dim": 32, "rope_parameters": SCALED | {"rope_type": "yarn"}, "norm_topk_prob": True},
    "mistral": GROUPED | {"sliding_window": 48},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2},
    "olmo2": GROUPED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWED | {"num_hidden_layers": 6},
    "phi3": {"original_max_position_embeddings": 256, "rope_parameters": LONG | {"rope_type": "longrope"}},
    "stablelm": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "granite": GROUPED | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "starcoder2": GROUPED,
    "cohere": GROUPED | {"logit_scale": 0.25},
}
BY_PIECES = ("gemma2", "phi3")  # the converter wants SentencePiece's own file for these
CONVERT = """
import runpy, sys
script, *folders = sys.argv[1:]
sys.path.insert(0, script.rpartition("/")[0])
for folder in folders:
    sys.argv = [script, folder, "--outfile", f"{folder}/f16.gguf", "--outtype", "f16", "--model-name", "seeded"]
    try:
        runpy.run_path(script, run_name="__main__")
    except (Exception, SystemExit) as error:
        print(f"{folder} is not converted: {error!r}")
"""


def with_pieces(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS.values()] * 3),
        model_writer=model,
        vocab_size=800,
        model_type="bpe",
        byte_fallback=True,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        **{f"{role}_piece": f"<{role}>" for role in ("pad", "eos", "bos")},
        user_defined_symbols=["<mask>", "<|endoftext|>"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)


def seed(family, folder):
    folder.mkdir(parents=True)
    tokenizer = (
        with_pieces(folder) if family in BY_PIECES else transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    )
    tokenizer.save_pretrained(folder)
    special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), **special, **SMALL | FAMILIES[family]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder)


def outcome(folder, type):
    if not (file := folder / f"{type}.gguf").exists():
        subprocess.run(
            ["llama-quantize", folder / "f16.gguf", file, type, "1"], check=True, capture_output=True
        )
    try:
        report = parity.run(
            engine="llama-cpp", file=file, model=str(folder), threads=1, cause_budget=5, details=False
        )
    except parity.ParityError as error:
        print(error.report or error, file=sys.stderr)
        return f"inconclusive: {str(error).splitlines()[0]}"
    print(report, file=sys.stderr)
    return "pass" if report.passed else str(report).splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0", "q4_0"])
    arguments = parser.parse_args()
    folders = [arguments.folder / family for family in arguments.families]
    for folder in (each for each in folders if not each.exists()):
        seed(folder.name, folder)
    if new := [each for each in folders if not (each / "f16.gguf").exists()]:
        script = arguments.source.absolute() / "convert_hf_to_gguf.py"
        subprocess.run([sys.executable, "-c", CONVERT, script, *new], check=True, stderr=subprocess.DEVNULL)
    print(f"| family | {' | '.join(arguments.types)} |\n|{' --- |' * (1 + len(arguments.types))}")
    for folder in (each for each in folders if (each / "f16.gguf").exists()):
        print(
            f"| {folder.name} | {' | '.join(outcome(folder, type) for type in arguments.types)} |", flush=True
        )


if __name__ == "__main__":
    main()
