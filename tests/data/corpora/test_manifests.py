import logging
import os

import lhotse
import numpy as np
import pytest
import soundfile

from asr_recipe.data.cuts import load_samples
from asr_recipe.data.manifests import audio_checks
from asr_recipe.errors import UserError


def table_of(space, name, *files):
    return space.table(name, ["audio", "text"], *([file, "some words"] for file in files))


def test_d1_mixed_rates_are_resampled_and_counted(space):
    for rate in 8000, 16000, 44100:
        space.audio(f"{rate}.wav", rate=rate)
    corpus = space.prepare(table_of(space, "t.tsv", "8000.wav", "16000.wav", "44100.wav"))
    assert corpus.sample_rate == 16000
    assert [len(load_samples(cut, 16000)) for cut in space.cuts(corpus.train[0]).values()] == [16000] * 3
    assert space.report(corpus)["sets"]["train"]["sample_rates"] == {"8000": 1, "16000": 1, "44100": 1}
    assert "2 resampled to 16000 Hz" in (corpus.folder / "report.txt").read_text()


def test_d1_a_telephone_corpus_stays_at_8_khz_whatever_its_noise(space):
    space.audio("a.wav", rate=8000)
    space.audio("noise/deep/n.WAV", 25)
    space.text("noise/broken.wav", "")
    table = table_of(space, "t.tsv", "a.wav")
    corpus = space.prepare(table, noise=str(space.folder / "noise"))
    assert (corpus.sample_rate, space.prepare(table, sample_rate=16000).sample_rate) == (8000, 16000)
    pieces = [len(load_samples(cut, 8000)) for cut in space.cuts(corpus.noise).values()]
    assert pieces == pytest.approx([25 * 8000 / 3] * 3, abs=1)
    assert space.reasons(corpus, "noise") == [("noise-broken", "unreadable audio")]


def test_d2_a_stereo_call(space):
    call = space.audio("call.wav", 3, channels=2)
    rows = [["call.wav", 0, 0, 1, "a"], ["call.wav", "right", 0.5, 2, "b"], ["call.wav", "", 2, 3, "c"]]
    corpus = space.prepare(space.table("t.tsv", ["audio", "channel", "start", "end", "text"], *rows))
    expected = [call[:16000, 0], call[8000:32000, 1], call[32000:].mean(axis=1)]
    for cut, samples in zip(space.cuts(corpus.train[0]).values(), expected, strict=True):
        lhotse.validate(cut, read_data=True)
        np.testing.assert_array_equal(load_samples(cut, 16000), samples)
        np.testing.assert_array_equal(cut.load_audio().mean(axis=0), samples)
    assert "1 downmixed to mono" in (corpus.folder / "report.txt").read_text()


def test_d3_no_duration_is_left_out_and_the_histogram_counts_them(space):
    for seconds in 0.15, 35, 160:
        space.audio(f"{seconds}.wav", seconds, rate=8000)
    corpus = space.prepare(table_of(space, "t.tsv", "0.15.wav", "35.wav", "160.wav"))
    assert [cut.duration for cut in space.cuts(corpus.train[0]).values()] == [0.15, 35, 160]
    histogram = space.report(corpus)["sets"]["train"]["durations"]
    assert {label for label, count in histogram.items() if count} == {"0-0.5 s", "30-60 s", "60 s up"}


@pytest.fixture
def faulty_table(space):
    for name in "good.wav", "cut.flac", "hole.flac":
        space.audio(name, 2)
    space.text("corrupt.wav", "RIFF and then nothing useful")
    whole = (space.folder / "cut.flac").read_bytes()
    (space.folder / "cut.flac").write_bytes(whole[: len(whole) // 2])
    (space.folder / "hole.flac").write_bytes(whole[:20000] + bytes(5000) + whole[25000:])
    rows = [[f"good{n}", "good.wav", "fine"] for n in range(6)] + [["silent", "good.wav", ""], []]
    rows += [[name.split(".")[0], name, "x"] for name in ("corrupt.wav", "cut.flac", "hole.flac", "missing.wav")]
    return space.table("t.tsv", ["id", "audio", "text"], *rows, ["text", "", "x"], ["good0", "good.wav", "again"])


def test_d4_faults_are_named_and_the_rest_goes_on(space, faulty_table):
    corpus = space.prepare(faulty_table)
    assert list(space.cuts(corpus.train[0])) == [*(f"good{n}" for n in range(6)), "silent"]
    assert dict(space.reasons(corpus)) == {
        "": "blank line",
        **dict.fromkeys(["corrupt", "cut", "hole"], "unreadable audio"),
        "missing": "missing audio",
        "text": "text without audio",
        "good0": "duplicate id",
    }
    text = (corpus.folder / "report.txt").read_text(encoding="utf-8")
    assert f"t.tsv:13: missing: missing audio: {space.folder}/missing.wav: No such file" in text
    assert "duplicate id: 1 utterances, 0.0006 h" in text


def test_d4_test_sets_are_never_filtered(space, faulty_table):
    cuts = space.cuts(space.prepare(table_of(space, "train.tsv", "good.wav"), test=faulty_table).test["test"])
    assert len(cuts) == 13 and len(load_samples(cuts["good0-2"], 16000)) == 32000
    for id in "corrupt", "cut", "hole", "missing", "text":
        assert cuts[id].supervisions[0].text == "x"
        with pytest.raises(UserError, match=f"{id}: .*audio"):
            load_samples(cuts[id], 16000)


def test_d4_a_mostly_unusable_corpus_stops_until_it_is_mended(space):
    space.audio("a.wav")
    table = table_of(space, "t.tsv", "a.wav", "b.wav", "c.wav")
    with pytest.raises(UserError, match=r"only 1 of 3 .*b\.wav: No such file.*failed-report\.txt"):
        space.prepare(table)
    assert "c.wav" in (space.work / "data/failed-report.txt").read_text(encoding="utf-8")
    space.audio("b.wav")
    assert list(space.cuts(space.prepare(table).train[0])) == ["a", "b"]


def test_audio_shared_with_training_is_found_by_content_and_span(space, caplog):
    soundfile.write(space.folder / "copy.flac", space.audio("a.wav"), 16000)
    space.audio("long.wav", 4, channels=2)
    header = ["id", "audio", "start", "end", "channel", "text"]
    train = space.table("train.tsv", header, ["a", "a.wav", "", "", "", "x"], ["l", "long.wav", 0, 2, 0, "x"])
    rows = [["copy", "copy.flac", "", "", ""], ["overlap", "long.wav", 1, 3, ""]]
    rows += [["after", "long.wav", 2, 4, 0], ["other_side", "long.wav", 0, 2, 1]]
    corpus = space.prepare(train, test=space.table("test.tsv", header, *([*row, "x"] for row in rows)))
    shared = [(entry["id"], entry["training_id"]) for entry in space.report(corpus)["shared_audio"]]
    assert shared == [("copy", "a"), ("overlap", "l")]
    assert "2 utterances of test share their audio" in caplog.text


def test_shared_spans_are_those_that_comparing_every_pair_finds(space):
    space.audio("a.wav", 10, rate=8000, channels=2)
    rng, header = np.random.default_rng(0), ["id", "audio", "start", "duration", "channel", "text"]

    def spans(count):
        return [(rng.integers(90), rng.integers(1, 10), rng.choice(["", "0", "1"])) for _ in range(count)]

    def table(name, rows):
        return space.table(name, header, *([n, "a.wav", a / 10, b / 10, c, "x"] for n, (a, b, c) in enumerate(rows)))

    train, test = spans(15), spans(100)
    pairs = {
        (str(m), str(n))
        for m, (start, length, side) in enumerate(test)
        for n, (begin, size, channel) in enumerate(train)
        if start < begin + size and begin < start + length and {side, channel} != {"0", "1"}
    }
    corpus = space.prepare(table("train.tsv", train), test=table("test.tsv", test))
    found = {(entry["id"], entry["training_id"]) for entry in space.report(corpus)["shared_audio"]}
    assert found <= pairs and dict(found).keys() == dict(pairs).keys() and 20 < len(found) < 80


@pytest.mark.parametrize(("speakers", "files", "unit"), [(20, 40, "speakers"), (2, 40, "recordings"), (1, 1, "utter")])
def test_the_largest_unit_that_is_small_enough_is_held_out(space, speakers, files, unit):
    for number in range(files):
        space.audio(f"{number}.wav", 12 / files, rate=8000)
    rows = [[n, f"{n % files}.wav", n % speakers, n // files / 10, 0.1, "x"] for n in range(120)]
    table = space.table("t.tsv", ["id", "audio", "speaker", "start", "duration", "text"], *rows)
    corpus = space.prepare(table, dev=None)
    train, dev = space.cuts(corpus.train[0]), space.cuts(corpus.dev["dev"])
    assert sorted(map(int, [*train, *dev])) == list(range(120)) and 6 <= len(dev) <= 15 and corpus.test == {}
    report = space.report(corpus)
    assert unit in report["sets"]["dev"]["note"] and not report["shared_audio"]
    if files > 1:
        assert not {cut.recording_id for cut in train.values()} & {cut.recording_id for cut in dev.values()}
    space.work /= "again"
    assert space.prepare(table, dev=None).key == corpus.key


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded. One named stop.wav interrupts the first run that reaches it."""
    names, decode = [], audio_checks.decode_whole

    def counting(path):
        names.append(path.rpartition("/")[2])
        if path.endswith("stop.wav") and names.count("stop.wav") == 1:
            raise InterruptedError
        return decode(path)

    monkeypatch.setattr(audio_checks, "decode_whole", counting)
    return names


def test_a_second_call_does_nothing_but_notices_changes(space, decoded, caplog):
    space.audio("a.wav"), space.audio("b.wav")
    table = table_of(space, "t.tsv", "a.wav")
    first = space.prepare(table)
    with caplog.at_level(logging.INFO):
        assert space.prepare(table) == first and "already done" in caplog.text

    os.utime(space.folder / "a.wav", (0, 0))
    assert space.prepare(table).key == first.key
    (space.folder / "b.wav").replace(space.folder / "a.wav")
    other_audio = space.prepare(table)
    decoded.clear()
    other_text = space.prepare(space.table("t.tsv", ["audio", "text"], ["a.wav", "other words"]))
    assert len({first.key, other_audio.key, other_text.key}) == 3 and not decoded


def test_audio_that_turns_up_in_any_searched_folder_is_noticed(space):
    space.audio("wav/a.wav")
    table = table_of(space, "lists/t.tsv", "wav/a.wav", "wav/late.wav")
    assert list(space.cuts(space.prepare(table).train[0])) == ["a"]
    space.audio("wav/late.wav")
    assert list(space.cuts(space.prepare(table).train[0])) == ["a", "late"]


def test_a_half_copied_wav_is_left_out_but_one_from_a_pipe_is_whole(space):
    space.audio("a.wav")
    whole = (space.folder / "a.wav").read_bytes()
    (space.folder / "half.wav").write_bytes(whole[: len(whole) // 2])
    for name, size in ("sox", 0x7FFFF000), ("ffmpeg", 0xFFFFFFFF), ("miscounted", len(whole)):
        (space.folder / f"{name}.wav").write_bytes(whole[:40] + size.to_bytes(4, "little") + whole[44:])
    corpus = space.prepare(table_of(space, "t.tsv", "half.wav", "sox.wav", "ffmpeg.wav", "miscounted.wav"))
    assert [cut.duration for cut in space.cuts(corpus.train[0]).values()] == [1, 1, 1]
    assert space.reasons(corpus) == [("half", "unreadable audio")]


def test_an_interrupted_check_continues(space, decoded):
    space.audio("a.wav"), space.audio("stop.wav")
    table = table_of(space, "t.tsv", "a.wav", "stop.wav")
    with pytest.raises(InterruptedError):
        space.prepare(table)
    with (space.work / "data/checks/audio.jsonl").open("a") as journal:
        journal.write('["half a li')
    assert len(space.cuts(space.prepare(table).train[0])) == 2 and decoded.count("a.wav") == 1


def test_word_times(space):
    space.audio("a.wav")
    table = table_of(space, "t.tsv", "a.wav")
    ctm = space.text("w.ctm", ";; comment\na 1 0.5 0.25 words 0.9\na 1 0.1 0.3 some\n")
    words = space.cuts(space.prepare(table, word_times=ctm).train[0])["a"].supervisions[0].alignment["word"]
    assert [(word.symbol, word.start, word.end) for word in words] == [("some", 0.1, 0.4), ("words", 0.5, 0.75)]
    for text, message in ("a some 0.1\n", r"w\.ctm:1: expected"), ("b 1 0 1 word\n", "none of the ids"):
        with pytest.raises(UserError, match=message):
            space.prepare(table, word_times=space.text("w.ctm", text))


def test_word_times_go_by_the_ids_that_the_transcripts_have(space):
    files = "x/1.wav", "y/1.wav", "a b.wav"
    for name in files:
        space.audio(name)
    ctm = space.text("w.ctm", "1 1 0 1 first\n1-2 1 0 1 second\na_b 1 0 1 third\n")
    cuts = space.cuts(space.prepare(table_of(space, "t.tsv", *files), word_times=ctm).train[0]).values()
    assert [cut.supervisions[0].alignment["word"][0].symbol for cut in cuts] == ["first", "second", "third"]
