"""The real sherpa-onnx on a folder that `export_onnx` wrote, and our own transcripts to compare with it."""

from pathlib import Path

import numpy as np
import onnx
import sherpa_onnx

from asr_recipe.text.policy import join_words

TAIL_SECONDS = 0.75  # of silence, which flushes a stream at the default chunk size


def sherpa_transcripts(onnx_folder, waveforms, sample_rate=16000, **options):
    """The text of each float32 waveform, spaced as ours is. The options are those of `sherpa_recognizer`."""
    recognizer = sherpa_recognizer(onnx_folder, sample_rate=sample_rate, **options)
    return [_as_ours(result.text) for result in sherpa_results(recognizer, waveforms, sample_rate)]


def our_transcripts(recognizer, waveforms, **options):
    """What `Recognizer` makes of the very frames that sherpa-onnx decodes.

    The two end a stream differently: sherpa-onnx must be fed silence, and `finish` appends padding frames. So a causal
    model gets that silence here, and no `finish`. Hotwords need one, to take back the bonus of a half-matched phrase.
    """
    if not recognizer.model.config.causal or options.get("hotwords"):
        return [result.text for result in recognizer.transcribe(waveforms, **options)]
    streams = [recognizer.stream(**options) for _ in waveforms]
    for stream, samples in zip(streams, waveforms):
        stream.feed(_with_tail(samples, recognizer.sample_rate))
    return [result.text for result in recognizer.advance(streams)]


def sherpa_recognizer(onnx_folder, method="greedy", int8=False, sample_rate=16000, hotwords=None, threads=1, **more):
    """Offline or streaming, as the files are. `method` is greedy, beam or ctc_greedy; `hotwords` is a file."""
    folder = Path(onnx_folder)

    def file(part):
        return str(folder / f"{part}{'.int8' * int8}.onnx")

    # The runtime would end the whole test process if it were given the other kind of encoder.
    encoder = onnx.load(folder / ("ctc.int8.onnx" if method == "ctc_greedy" else "encoder.int8.onnx"))
    streaming = any(entry.key == "decode_chunk_len" for entry in encoder.metadata_props)
    kind = sherpa_onnx.OnlineRecognizer if streaming else sherpa_onnx.OfflineRecognizer
    options = {"tokens": str(folder / "tokens.txt"), "sample_rate": sample_rate, "num_threads": threads}
    if method == "ctc_greedy":
        return (kind.from_zipformer2_ctc if streaming else kind.from_zipformer_ctc)(model=file("ctc"), **options)
    if hotwords or method == "beam":
        options["decoding_method"] = "modified_beam_search"
    if hotwords:
        options |= {"hotwords_file": str(hotwords), "modeling_unit": "bpe", "bpe_vocab": str(folder / "bpe.vocab")}
    parts = {part: file(part) for part in ("encoder", "decoder", "joiner")}
    return kind.from_transducer(**parts, **options | more)


def sherpa_results(recognizer, waveforms, sample_rate=16000):
    """The runtime's own results. Streams are decoded together, so their states are stacked and split."""
    streams = [recognizer.create_stream() for _ in waveforms]
    if isinstance(recognizer, sherpa_onnx.OfflineRecognizer):
        for stream, samples in zip(streams, waveforms):
            stream.accept_waveform(sample_rate, samples)
            recognizer.decode_stream(stream)
        return [stream.result for stream in streams]
    for stream, samples in zip(streams, waveforms):
        stream.accept_waveform(sample_rate, _with_tail(samples, sample_rate))
        stream.input_finished()
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
    return [recognizer.get_result_all(stream) for stream in streams]


def _with_tail(samples, sample_rate):
    return np.pad(samples, (0, round(TAIL_SECONDS * sample_rate)))


def _as_ours(text):
    """The runtime prints the marks that spell nothing, and broken characters; `Tokenizer.decode` drops them."""
    for mark in "<unk>", "<sos/eos>", "\ufffd":
        text = text.replace(mark, "")
    return join_words(text.split())
