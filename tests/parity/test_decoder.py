import pytest
from command_line import TINY, edited, parity, reported, wav, with_setting
from other_runtimes import needs

from dumps.decoders.speech import AUDIO
from parity.verdict.prompt import difference, with_audio

QUICK = ("--decoder", "--threads", 1, "--no-details", "--cause-budget", 0)


@pytest.fixture
def judged(speech, tmp_path):
    def run(*flags, engine="transcribe-cpp"):
        outcome = reported(
            "run", *QUICK, "--engine", engine, "--audio", wav(tmp_path / "a.wav", speech, 1), *flags
        )
        outcome.report["cases"].reverse()  # the decoder's is then `outcome.case`
        assert outcome.case["name"].endswith("decoder"), outcome.out
        return outcome

    return run


@pytest.mark.parametrize(
    ("arch", "matrix", "row"),
    [
        ("whisper", "dec.blocks.1.cross_attn.k.weight", "dec_block_1_out"),
        ("qwen3-asr", "dec.blocks.0.attn.v.weight", "dec_block_0_out"),
        ("funasr-nano", "dec.layers.1.ffn.down.weight", "dec_logits"),
    ],
)
def test_a_matrix_that_is_one_percent_off_fails_its_row_and_no_other(
    arch, matrix, row, judged, gguf_of, tmp_path
):
    outcome = judged("--file", edited(gguf_of(arch), tmp_path / "bad.gguf", matrix, lambda w: 1.01 * w))
    assert outcome.failing == [row] and "which is upstream's" in outcome.out
    assert outcome.rows["dec_embed_out"]["status"] == "pass"


def test_a_ruined_block_is_still_located(judged, gguf_of, tmp_path):
    bad = edited(
        gguf_of("qwen3-asr"), tmp_path / "bad.gguf", "dec.blocks.0.ffn.down.weight", lambda w: -3 * w
    )
    assert judged("--file", bad).failing == ["dec_block_0_out"]


def test_a_good_quantized_file_passes(judged, gguf_of):
    outcome = judged("--file", gguf_of("qwen3-asr", "q8_0"))
    assert outcome.status == 0 and outcome.rows["dec_logits"]["status"] == "pass"


def test_a_prompt_with_another_token_fails_although_every_row_passes(judged, gguf_of, tmp_path):
    bad = with_setting(gguf_of("qwen3-asr"), tmp_path / "bad.gguf", "audio_end_token_id", 7)
    outcome = judged("--file", bad)
    assert outcome.failing == [] and outcome.case["verdict"] == "fail"
    assert "the engine's token ids are [13 rows of audio, 7, " in outcome.out


def test_a_prompt_with_too_many_audio_rows_says_so():
    expected = [5, 5, AUDIO, AUDIO, AUDIO, 6]
    assert with_audio([5, 5, 0, 0, 0, 6], expected) == expected
    told = difference(with_audio([5, 5, 0, 0, 0, 0, 6], expected), expected)
    assert "[4 rows of audio, 6]" in told and "[3 rows of audio, 6]" in told


def test_an_engine_with_no_decoder_names_one_that_has():
    assert parity("run", "--arch", "whisper", "--decoder").refused("native", "transcribe-cpp")
    assert parity("run", "--arch", "sensevoice", "--engine", "transcribe-cpp", "--decoder").refused(
        "has none"
    )


@needs("llama-mtmd-cli")
def test_llama_cpps_decoder_passes_on_upstreams_prompt(judged):
    outcome = judged("--arch", "qwen3-asr", "--model", "seeded", engine="llama-cpp")
    assert outcome.case["verdict"] == "pass" and outcome.rows["dec_block_0_out"]["status"] == "pass"


@pytest.mark.slow
def test_whisper_tiny_passes_at_f32_and_its_f16_sums_are_named(judged, gguf_of):
    assert judged("--file", gguf_of("whisper", "f32", TINY)).status == 0
    half = ("--file", gguf_of("whisper", "f16", TINY))
    assert "attention-sums-in-f16@dec_block_0_out" in judged(*half, "--cause-budget", 120).out
    allowed = judged(*half, "--allow", "attention-sums-in-f16")
    assert allowed.status == 0 and "no longer needed" not in allowed.out
