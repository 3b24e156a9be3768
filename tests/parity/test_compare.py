import functools

import numpy as np
import pytest
import safetensors.numpy
from command_line import ARCHITECTURES, TINY, parity, reported, seeded, wav

import dumps


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    @functools.cache
    def made(arch, engine, *flags, model="seeded"):
        path = tmp_path_factory.mktemp("dump") / f"{engine}.safetensors"
        outcome = parity("dump", "--arch", arch, "--model", model, "--engine", engine, *flags, "--out", path)
        assert outcome.status == 0, outcome.err
        return path

    return made


@pytest.fixture
def taps(dumped):
    return {name: value.copy() for name, value in dumps.load(dumped("qwen3-asr", "native")).tensors.items()}


@pytest.fixture(params=["compare", "run --dump"])
def judge(request, dumped, tmp_path):
    def judged(tensors, *flags):
        path = tensors
        if isinstance(tensors, dict):
            np.savez(path := tmp_path / "theirs.npz", **tensors)
        if request.param == "compare":
            return reported("compare", dumped("qwen3-asr", "reference"), path, *flags)
        return seeded("qwen3-asr", "--dump", path, "--cause-budget", 0, *flags)

    return judged


@pytest.mark.thinned("qwen3")
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_our_dump_passes_against_the_limits_in_the_references(dumped, arch):
    outcome = reported("compare", dumped(arch, "reference"), dumped(arch, "native"))
    assert outcome.status == 0, outcome.out
    assert list(outcome.rows) == dumps.load(dumped(arch, "native")).manifest["order"]
    assert "seeded random weights" in outcome.out


@pytest.mark.slow
@pytest.mark.parametrize("tap", ["embed_out", "block_1_out", "block_3_out", "final_out"])
@pytest.mark.parametrize("part", ["frame", "channel"])
def test_one_frame_or_the_quietest_channel_off_by_a_thousandth_fails_on_whisper_tiny(
    dumped, tmp_path, tap, part
):
    dump = dumps.load(dumped("whisper", "native", model=TINY))
    value = dump.tensors[tap] = dump.tensors[tap].copy()
    index = 1234 if part == "frame" else np.linalg.norm(value, axis=0).argmin()
    (value if part == "frame" else value.T)[index] *= 1.001
    (tmp_path / "d").write_bytes(dump.to_bytes())
    outcome = reported("compare", dumped("whisper", "reference", model=TINY), tmp_path / "d")
    assert (outcome.status, [name for name in outcome.failing if not outcome.rows[name]["follows"]]) == (
        1,
        [tap],
    )
    assert f"{part} {index}" in outcome.case["description"]


def test_a_sparse_dump_is_judged_over_its_spans_and_the_report_says_so(judge, taps):
    sparse = {"mel_in": taps["mel_in"], "block_last_out": taps["block_3_out"], "proj_out": taps["proj_out"]}
    outcome = judge(sparse)
    assert outcome.status == 0 and "holds 3 of 9 taps" in outcome.out
    assert outcome.rows["proj_out"]["covers"] == ["ln_post_out"]
    assert judge(sparse | {"block_last_out": taps["block_3_out"] * 1.0001}).case["first_bad"] == "block_3_out"


def test_the_output_alone_is_enough_and_everything_but_the_output_is_not(judge, taps):
    assert judge({"proj_out": taps["proj_out"]}).status == 0
    del taps["proj_out"]
    outcome = judge(taps)
    assert (outcome.status, outcome.failing) == (1, ["proj_out"])


def test_a_tap_that_the_manifest_lists_and_the_file_lacks_fails(judge, dumped, taps, tmp_path):
    with safetensors.safe_open(dumped("qwen3-asr", "native"), "numpy") as file:
        metadata = file.metadata()
    del taps["block_1_out"]
    safetensors.numpy.save_file(taps, tmp_path / "d", metadata)
    assert judge(tmp_path / "d").failing == ["block_1_out"]


def test_a_map_gives_unknown_names_their_taps(judge, taps):
    theirs = {"out": taps["proj_out"], "layer0": taps["block_0_out"], "layer1": taps["block_1_out"]}
    assert judge({"out": taps["proj_out"][::-1] ** 2}).refused("no known tap", "--map")
    outcome = judge(theirs, "--map", "out=proj_out", "--map", "layer{n}=block_{n}_out")
    assert outcome.status == 0 and outcome.rows["block_1_out"]["status"] == "pass"


def test_a_batch_axis_and_a_transposition_are_read_and_the_latter_reported(judge, taps):
    outcome = judge({name: value[None] for name, value in taps.items()} | {"mel_in": taps["mel_in"].T})
    assert outcome.status == 0 and "read transposed: mel_in" in outcome.out


def test_two_different_tensors_for_one_tap_are_refused(judge, taps):
    assert judge(taps | {"block_last_out": taps["block_2_out"]}).refused("two different tensors")


@pytest.mark.parametrize(
    "spoil", [lambda x: x * np.nan, lambda x: x[:-1], lambda x: np.stack([x, x]), np.zeros_like]
)
def test_nan_zeros_and_wrong_shapes_fail(judge, taps, spoil):
    outcome = judge(taps | {"block_1_out": spoil(taps["block_1_out"])})
    assert (outcome.status, outcome.case["first_bad"]) == (1, "block_1_out")


def test_a_dump_of_other_audio_is_stale(judge, dumped):
    assert judge(dumped("qwen3-asr", "native", "--signal", "noise:160508")).refused("stale")


@pytest.mark.slow
def test_half_precision_taps_pass_only_when_that_is_allowed(dumped, taps, tmp_path):
    np.savez(
        path := tmp_path / "half.npz", **{name: value.astype(np.float16) for name, value in taps.items()}
    )
    refused = seeded("qwen3-asr", "--dump", path)
    assert refused.status == 1
    assert any("it passes with --precision f16" in note for note in refused.case["notes"])
    assert seeded("qwen3-asr", "--dump", path, "--precision", "f16").status == 0
    assert parity("compare", dumped("qwen3-asr", "reference"), path, "--precision", "f16").refused(
        "no limits for f16"
    )
    limits = dumped("qwen3-asr", "reference", "--precision", "f16")
    assert [parity("compare", limits, path, *flags).status for flags in ([], ["--precision", "f16"])] == [
        1,
        0,
    ]


def test_without_stored_limits_compare_needs_one(dumped, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((4, 4)), y=np.ones(3))
    np.savez(tmp_path / "b.npz", x=np.ones((4, 4)) * 1.001, y=np.ones(3))
    np.savez(tmp_path / "c.npz", y=np.ones(3))
    a, b, c = (tmp_path / f"{name}.npz" for name in "abc")
    assert parity("compare", a, b).refused("--limit")
    assert [parity("compare", a, b, "--limit", limit).status for limit in (2e-3, 5e-4, "nan", "inf")] == [
        0,
        1,
        2,
        2,
    ]
    assert reported("compare", a, c, "--limit", 1).failing == ["x"]


@pytest.mark.slow
def test_a_whisper_dump_of_long_audio_holds_every_window(dumped, speech, tmp_path):
    audio = ("--audio", wav(tmp_path / "long.wav", speech, 31))
    ours = dumped("whisper", "native", *audio)
    assert len(dumps.load(ours).tensors["final_out"]) == 3000
    assert parity("compare", dumped("whisper", "reference", *audio), ours).status == 0
    outcome = seeded("whisper", *audio, "--dump", ours)
    assert [case["verdict"] for case in outcome.report["cases"]] == ["pass", "pass"]
    np.savez(tmp_path / "first.npz", final_out=dumps.load(ours).tensors["final_out"][:1500])
    assert seeded("whisper", *audio, "--dump", tmp_path / "first.npz").refused("2 windows")


def test_inspect_shows_a_dump(dumped):
    out = parity("inspect", dumped("qwen3-asr", "reference")).out
    assert all(words in out for words in ("a ggml-parity dump", "qwen3-asr", "input_hash", "11x13x128"))


def test_no_precision_is_so_coarse_that_zeros_pass(dumped, tmp_path):
    flags = ("--signal", "silence:37000", "--precision", "bf16")
    reference = dumped("funasr-nano", "reference", *flags)
    np.savez(path := tmp_path / "z.npz", **{"adaptor.out": 0 * dumps.load(reference).tensors["adaptor.out"]})
    for outcome in (
        seeded("funasr-nano", *flags, "--dump", path, "--cause-budget", 0),
        reported("compare", reference, path, *flags[2:]),
    ):
        assert (outcome.status, outcome.rows["adaptor.out"]["limit"]) == (1, 0.25)
        assert "honest engines may land as far off" in outcome.case["description"]


def test_a_lost_tap_fails_under_a_map_too(judge, taps, tmp_path):
    manifest = {"ggml_parity": '{"version": 1, "order": ["l0", "l1", "proj_out"]}'}
    safetensors.numpy.save_file(
        {"l0": taps["block_0_out"], "proj_out": taps["proj_out"]}, tmp_path / "d", manifest
    )
    assert judge(tmp_path / "d", "--map", "l{n}=block_{n}_out").failing == ["block_1_out"]


def test_a_tensor_meant_as_a_tap_is_never_left_unjudged(judge, taps):
    assert judge(taps | {"block_9_out": taps["block_0_out"]}).refused("block_9_out", "--model")
    assert judge(taps | {"l0": taps["block_0_out"]}, "--map", "l{n}=blok_{n}_out").refused("blok_0_out")


def test_an_alias_in_the_expected_dump_meets_its_numbered_tap(taps, tmp_path):
    np.savez(tmp_path / "a.npz", block_last_out=taps["block_3_out"], proj_out=taps["proj_out"])
    np.savez(tmp_path / "b.npz", **taps | {"block_3_out": taps["block_3_out"] * np.nan})
    assert reported("compare", tmp_path / "a.npz", tmp_path / "b.npz", "--limit", 1e-4).failing == [
        "block_3_out"
    ]


def test_taps_without_an_output_never_pass_whatever_the_architecture(taps, tmp_path):
    np.savez(path := tmp_path / "a.npz", mel_in=taps["mel_in"], block_0_out=taps["block_0_out"])
    assert parity("compare", path, path, "--limit", 1e-4).refused("no output tap")


def test_a_dump_of_other_weights_fails_with_a_hint(dumped):
    other = dumped("qwen3-embedding", "native", "--type", "q4_0")
    outcome = seeded("qwen3-embedding", "--dump", other, "--cause-budget", 0)
    assert outcome.status == 1 and "pass its --file or --type" in outcome.out
