"""Stage 1: Lhotse manifests of the corpus, and a report of what cannot be used."""

import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path

from asr_recipe.audio import AUDIO_SUFFIXES
from asr_recipe.data.corpora.config import CorpusConfig
from asr_recipe.data.corpora.finder import run_commands
from asr_recipe.data.corpora.listing import Listing, files_under
from asr_recipe.data.corpora.sources import find_corpus
from asr_recipe.data.corpora.word_times import add_word_times
from asr_recipe.data.manifests import report as reports
from asr_recipe.data.manifests.audio_checks import check_audio_files
from asr_recipe.data.manifests.cut_writer import write_cuts
from asr_recipe.data.manifests.screening import UtteranceSet, screen
from asr_recipe.data.manifests.splits import hold_out
from asr_recipe.data.prepared import DESCRIPTION, PreparedCorpus
from asr_recipe.errors import UserError, require
from asr_recipe.files import build_once, content_key, file_state, key_of, read_json, write_json, write_text
from asr_recipe.progress import progress

log = logging.getLogger(__name__)

FORMAT = 1  # raised when the same inputs would give other manifests
TELEPHONE_RATE, WIDEBAND_RATE = 8000, 16000


def prepare_corpus(corpus: CorpusConfig, work_dir: Path, sample_rate: int | None) -> PreparedCorpus:
    """Fetch, check and list the corpus, unless that was done for these settings and inputs.

    Without `sample_rate`, a corpus whose training audio is all 8 kHz gets that rate, and any other 16 kHz.
    """
    data, listing = work_dir.absolute() / "data", find_corpus(corpus, work_dir.absolute())
    inputs = {str(path): _input_key(path) for path in listing.inputs()}
    listing_key = key_of(FORMAT, asdict(corpus) | {"mirror": None}, sample_rate, inputs)

    def folder_for(files: list[str]) -> Path:
        states = hashlib.sha256()
        for file in progress(files, "Looking for changed audio", unit=" files"):
            states.update(f"{file_state(file)}\n".encode())
        return data / f"corpus-{key_of(listing_key, states.hexdigest())}"

    # The files that these lists name are remembered, so that a second call need not parse the lists to watch them.
    watched = data / "checks" / f"files-{listing_key}.json"
    if watched.exists() and (folder := folder_for(read_json(watched))).is_dir():
        log.info("Manifests: already done, in %s", folder)
    else:
        sets = _read(listing)
        watched.parent.mkdir(parents=True, exist_ok=True)
        failed = run_commands(listing.commands, watched.with_name("commands.lock"))
        named = {file for each in sets for u in each.utterances for file in (u.audio, u.feature_file) if file}
        files = sorted(named | listing.watched)
        folder = folder_for(files)
        build_once(folder, lambda scratch: _build(listing, sets, failed, sample_rate, scratch))
        if not failed:  # else the next run tries those commands again: their program may be installed by then
            write_text(watched, json.dumps(files))
        log.info("Manifests and the data report: %s", folder / "report.txt")
    for line in read_json(folder / DESCRIPTION)["warnings"]:
        log.warning("%s", line)
    return PreparedCorpus.load(folder)


def _input_key(path: Path) -> str:
    """A file's contents, or a folder's names, sizes and times. Audio is watched file by file instead."""
    if path.is_dir():
        suffixes = tuple(AUDIO_SUFFIXES)
        return key_of([file if file.endswith(suffixes) else file + file_state(file) for file in files_under(path)])
    try:
        return content_key(path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error


def _read(listing: Listing) -> list[UtteranceSet]:
    sets: dict[str, UtteranceSet] = {}
    for source in listing.sources:
        utterances = sets.setdefault(source.name, UtteranceSet(source.role, source.name)).utterances
        utterances.extend(progress(source.read(), f"Reading {source.name}", unit=" utterances"))
    return list(sets.values())


def _build(
    listing: Listing, sets: list[UtteranceSet], failed: dict[str, str], sample_rate: int | None, folder: Path
) -> None:
    """Fill `folder`, which lies in work_dir/data. `failed` has the audio that its command did not give."""
    audio = dict.fromkeys(u.audio for each in sets for u in each.utterances if u.audio and u.audio not in failed)
    checks = check_audio_files(audio, folder.parent / "checks" / "audio.jsonl") | failed
    for each in sets:
        screen(each, checks)
    if listing.word_times:  # now that each utterance has an id of its own
        add_word_times(listing.word_times, (utterance for each in sets for utterance in each.utterances))
    sample_rate = sample_rate or _choose_sample_rate(sets, listing)
    _refuse_unusable(sets, sample_rate, folder.parent / "failed-report.txt")
    if not any(each.role == "dev" for each in sets):
        sets.append(hold_out([each for each in sets if each.role == "train"]))

    missing = list(listing.missing_parts)
    if lost := sum(bool(u.id) for each in sets if each.role == "unassigned" for u in each.utterances):
        missing.append(f"the audio of {lost} transcribed utterances")
    report = reports.make_report(sets, sample_rate, missing)
    write_json(folder / "report.json", report)
    write_text(folder / "report.txt", reports.as_text(report))
    for line in reports.summary(report):
        log.info("%s", line)
    facts = {"sample_rate": sample_rate, "missing_parts": missing, "warnings": reports.warnings(report)}
    write_json(folder / DESCRIPTION, facts | _write_manifests(sets, listing.shar_folders, sample_rate, folder))


def _write_manifests(sets: list[UtteranceSet], shar_folders: dict[str, Path], sample_rate: int, folder: Path) -> dict:
    """Returns each role's manifests by name, and their keys."""
    manifests: dict[str, dict[str, str]] = {"train": {}, "dev": {}, "test": {}, "noise": {}}
    digests, contents = {}, {}
    for each in sets:
        if each.role in manifests and (each.role != "train" or each.usable()):  # all of a source may be held out
            file = manifests[each.role][each.name] = f"{each.name}.jsonl.gz"
            digests[file], contents[each.name] = write_cuts(each, sample_rate, folder / file)
    for name, shar in shar_folders.items():
        manifests["train"][name] = str(shar)
        digests[str(shar)] = contents[name] = _input_key(shar)
    # Keyed by contents alone, so that touching or restoring a file does not make it another experiment.
    trained_on = [contents[name] for name in (*manifests["train"], *manifests["noise"])]
    return {**manifests, "digests": digests, "training_key": key_of(sample_rate, trained_on)}


def _choose_sample_rate(sets: list[UtteranceSet], listing: Listing) -> int:
    """Upsampled telephone speech leaves the top bins empty. Where training audio is not opened, dev speaks for it."""
    for role in ["dev"] if listing.shar_folders else ["train", "dev"]:
        if rates := {u.info.sample_rate for each in sets if each.role == role for u in each.utterances if u.info}:
            return TELEPHONE_RATE if max(rates) <= TELEPHONE_RATE else WIDEBAND_RATE
    return WIDEBAND_RATE


def _refuse_unusable(sets: list[UtteranceSet], sample_rate: int, report_file: Path) -> None:
    if bad := next((each for each in sets if each.is_mostly_unusable()), None):
        require(bad.utterances, f"the corpus's {bad.name} set lists no utterances")
        report = reports.make_report(sets, sample_rate, [])
        write_text(report_file, reports.as_text(report))
        facts = report["sets"][bad.name]
        reason = max(facts["reasons"], key=lambda reason: facts["reasons"][reason]["utterances"])
        example = next(entry for entry in facts["unusable"] if entry["reason"] == reason) | {"kept": False}
        advice = ". If the audio is elsewhere, set corpus.root" if reason == "missing audio" else ""
        raise UserError(
            f"the corpus's {bad.name} set is mostly unusable: only {facts['utterances']} of {len(bad.utterances)} "
            f"utterances can be used. For example, {reports.describe_unusable(example)}. "
            f"{report_file} names them all{advice}"
        )
