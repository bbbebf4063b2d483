"""The README of an export: the lines that run it in sherpa-onnx, with the settings that the files cannot carry."""

from asr_recipe.features import FRAMES_PER_SECOND
from asr_recipe.model.folder import ModelFolder
from asr_recipe.model.streaming import Chunking
from asr_recipe.text.policy import is_cjk

TITLE = "# A model for sherpa-onnx, exported by asr-recipe\n"

_PAGE = """{title}
{form}, for {rate} Hz audio; sherpa-onnx resamples other rates. Text: {policy}.
Each `.int8.onnx` file is a smaller stand-in for the `.onnx` file of the same name.

After `pip install sherpa-onnx soundfile`, in this folder:

```python
import sherpa_onnx
import soundfile

{create}
samples, rate = soundfile.read("audio.wav", dtype="float32", always_2d=True)
stream = recognizer.create_stream()
stream.accept_waveform(rate, samples.mean(axis=1))
{decode}
```
"""
_OFFLINE = """recognizer.decode_stream(stream)
print(stream.result.text)"""
_STREAMING = """stream.accept_waveform(rate, [0.0] * int({tail} * rate))  # without this silence the last words are lost
stream.input_finished()
while recognizer.is_ready(stream):
    recognizer.decode_stream(stream)
print(recognizer.get_result(stream))"""
_TRANSDUCER = """recognizer = sherpa_onnx.{kind}Recognizer.from_transducer(
    encoder="encoder.onnx", decoder="decoder.onnx", joiner="joiner.onnx", tokens="tokens.txt", sample_rate={rate},{more}
)"""
_HOTWORD_OPTIONS = """
    decoding_method="modified_beam_search", hotwords_file="hotwords.txt", hotwords_score=1.5,
    modeling_unit="{unit}", bpe_vocab="bpe.vocab","""
_HOTWORDS = """
## Hotwords

Put one phrase on each line of `hotwords.txt`, written as the model writes: sherpa-onnx does not change case.{limit}

```python
{create}
```
"""
_CTC = """
## The CTC head

```python
{create}
```
"""


def readme(folder: ModelFolder, chunking: Chunking | None) -> str:
    config, rate = folder.model.config, folder.sample_rate
    if chunking:
        # The runtime runs only whole windows. The extra 0.3 s lets the model emit what it has held back.
        tail = round(folder.model.encoder.window(chunking)[0] / FRAMES_PER_SECOND + 0.3, 2)
        form = f"Streaming, in chunks of {20 * chunking.size} ms with {20 * chunking.left_context} ms of left context"
        kind, ctc_factory, decode = "Online", "from_zipformer2_ctc", _STREAMING.format(tail=tail)
    else:
        form, kind, ctc_factory, decode = "Offline", "Offline", "from_zipformer_ctc", _OFFLINE
    ctc = f'recognizer = sherpa_onnx.{kind}Recognizer.{ctc_factory}(\n    model="ctc.onnx", tokens="tokens.txt", '
    ctc += f"sample_rate={rate},\n)"
    create = _TRANSDUCER.format(kind=kind, rate=rate, more="") if config.transducer else ctc
    policy = folder.tokenizer.policy.describe()
    page = _PAGE.format(title=TITLE, form=form, rate=rate, policy=policy, create=create, decode=decode)
    if not config.transducer:
        return page
    chinese = any(map(is_cjk, folder.tokenizer.alphabet))
    options = _HOTWORD_OPTIONS.format(
        unit="bbpe" if folder.tokenizer.is_byte_level else "cjkchar+bpe" if chinese else "bpe"
    )
    limit = "\nIt cannot use a phrase with a Chinese character that is not in `tokens.txt`." if chinese else ""
    page += _HOTWORDS.format(limit=limit, create=_TRANSDUCER.format(kind=kind, rate=rate, more=options))
    return page + _CTC.format(create=ctc) if config.ctc else page
