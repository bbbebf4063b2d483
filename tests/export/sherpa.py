"""The real sherpa-onnx on a folder that `export_onnx` wrote."""

from pathlib import Path

import numpy as np
import onnx
import sherpa_onnx

from asr_recipe.text.policy import join_words

PACKET_SECONDS = 0.1


def sherpa_transcripts(onnx_folder, waveforms, sample_rate=16000, **options):
    """The text of each float32 waveform, spaced as ours is. The options are those of `sherpa_recognizer`."""
    recognizer = sherpa_recognizer(onnx_folder, sample_rate=sample_rate, **options)
    return [sherpa_text(recognizer, samples, sample_rate) for samples in waveforms]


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


def sherpa_text(recognizer, samples, sample_rate=16000, tail_seconds=0.75):
    """A streaming recognizer gets the audio in packets, and then the silence that flushes it."""
    stream = recognizer.create_stream()
    if isinstance(recognizer, sherpa_onnx.OfflineRecognizer):
        stream.accept_waveform(sample_rate, samples)
        recognizer.decode_stream(stream)
        return _as_ours(stream.result.text)
    samples = np.pad(samples, (0, round(tail_seconds * sample_rate)))
    packet = round(PACKET_SECONDS * sample_rate)
    for start in range(0, len(samples), packet):
        stream.accept_waveform(sample_rate, samples[start : start + packet])
        if start + packet >= len(samples):
            stream.input_finished()
        while recognizer.is_ready(stream):
            recognizer.decode_stream(stream)
    return _as_ours(recognizer.get_result(stream))


def _as_ours(text):
    """The runtime prints the marks that spell nothing, and broken characters; `Tokenizer.decode` drops them."""
    for mark in "<unk>", "<sos/eos>", "\ufffd":
        text = text.replace(mark, "")
    return join_words(text.split())
