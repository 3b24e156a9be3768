"""Language models and embedders in llama.cpp."""

import re

import llama_files
import pytest
from command_line import parity, reported
from other_runtimes import needs

pytestmark = needs("llama-completion")


def run(file, model, *flags):
    return reported("run", "--file", file, "--model", model, "--threads=1", "--no-details", *flags)


def test_a_language_model_is_judged_on_a_prompt_on_steps_and_on_its_tokens(model, written):
    outcome = run(written(), model, "--engine", "llama-cpp")
    assert outcome.status == 0, outcome.out + outcome.err
    assert outcome.case["facts"]["tokens"].endswith("2 one at a time")
    assert max(row["limit"] or 0 for row in outcome.case["tensors"]) < 1e-4
    assert re.search(r"pass  tokens: \d+ texts get upstream's ids", outcome.out)


@pytest.mark.thinned(every=3)
@pytest.mark.parametrize(
    ("how", "named"),
    [
        ({"keys": {"llama.attention.layer_norm_rms_epsilon": 1e-6}}, "layer_norm_rms_epsilon: is 1e-06"),
        ({"keys": {"llama.rope.freq_base": 1e4}}, "llama.rope.freq_base: is 10000"),
        ({"permuted": False}, "Q and K permutation"),
        ({"keys": {"tokenizer.ggml.pre": "qwen2"}}, "tokenizer.ggml.pre is 'qwen2'"),
        ({"keys": {"tokenizer.ggml.add_bos_token": True}}, "it adds <|s|> (id 0) as BOS"),
        ({"keys": {"tokenizer.ggml.eos_token_id": 0}}, "upstream stops at <|e|> (id 1)"),
    ],
)
def test_a_spoiled_file_fails_by_name(model, written, how, named):
    outcome = run(written(**how), model, "--cause-budget", 5 * ("permuted" in how))
    assert outcome.status == 1 and named in outcome.out, outcome.out + outcome.err
    assert bool(outcome.failing) == ("tokenizer" not in str(how))


def test_an_allowed_difference_of_tokens_lets_in_no_other(model, written):
    file, flags = written(keys={"tokenizer.ggml.pre": "qwen2"}), ("--signal", "tokens:6")
    (ids,) = set(re.findall(r"--allow (tokens-\S+)", run(file, model, *flags).out))
    assert run(file, model, *flags, "--allow", ids).status == 0
    assert run(written(keys={"tokenizer.ggml.pre": "gpt-4o"}), model, *flags, "--allow", ids).status == 1


def test_its_own_program_is_judged_on_the_rows_that_it_computes(model, written):
    command = "llama-completion -m {file} -f {text} -n 3 -t 1 -c 256 -no-cnv --ignore-eos"
    outcome = run(written(), model, "--capture", command, "--decoder")
    assert outcome.status == 0 and outcome.rows["output"]["shape"][0] == 3, outcome.out + outcome.err
    last_row = written(), model, "--capture", command.replace("-n 3", "-n 1")
    assert (run(*last_row).status, run(*last_row, "--decoder").status) == (0, 2)


def test_a_window_that_llama_cpp_drops_is_reached_by_default(tmp_path):
    model = llama_files.seeded_model(tmp_path, "mistral", sliding_window=150)
    file = llama_files.write(model, tmp_path / "model.gguf")
    outcome = run(file, model, "--cause-budget=0")
    assert outcome.failing and "attention.sliding_window: is missing" in outcome.out


def test_an_embedder_is_judged_through_its_pooling(tmp_path):
    model = llama_files.as_an_embedder(llama_files.seeded_model(tmp_path, "qwen3"))
    for pooling, status in ((1, 0), (3, 1)):
        keys = {"qwen3.pooling_type": pooling}
        file = llama_files.write(model, tmp_path / "model.gguf", arch="qwen3", permuted=False, keys=keys)
        outcome = run(file, model, "--engine=llama-cpp", "--cause-budget=0")
        assert outcome.status == status and outcome.failing == ["output"] * status, outcome.out + outcome.err
    assert "qwen3.pooling_type: is 3" in outcome.out and "pass  normalisation" in outcome.out


def test_our_own_embedder_needs_no_model(gguf_of):
    outcome = reported(
        "run", "--engine=llama-cpp", "--file", gguf_of("qwen3-embedding", "q8_0"), "--threads=1"
    )
    assert outcome.case["verdict"] == "pass" and outcome.rows["output"]["shape"][0] == 1, (
        outcome.out + outcome.err
    )


def test_a_mask_as_long_as_the_model_is_wide_hides_no_layer(model, written):
    outcome = run(written(), model, "--signal=tokens:66")
    assert outcome.status == 0 and outcome.rows["model.layers.0"]["status"] == "pass", outcome.out


def test_it_can_be_gated(model, written, tmp_path):
    (tmp_path / "parity.toml").write_text(
        f'[[case]]\nname = "a"\nfile = "{written().name}"\nmodel = "{model}"\nthreads = 1'
    )
    assert [parity(command, tmp_path).status for command in ("freeze", "gate")] == [0, 0]
    written(keys={"tokenizer.ggml.pre": "qwen2"})
    assert parity("gate", tmp_path).status == 1
