"""From what a list says about its audio, a path or a shell command, to a file."""

import os
import subprocess
from pathlib import Path

from filelock import FileLock

from asr_recipe.data.corpora.listing import Command, Listing
from asr_recipe.data.parallel import map_in_threads
from asr_recipe.errors import require
from asr_recipe.files import file_state, key_of, written_whole


class Finder:
    """For a list that is kept in `folder`. What it has to run, and what else could matter, is noted in `listing`."""

    def __init__(self, folder: Path, root: Path | None, listing: Listing, command_outputs: Path | None) -> None:
        """`command_outputs` is a folder, or None to refuse commands."""
        self._listing, self._command_outputs = listing, command_outputs
        starts = [root, folder, Path.cwd(), *folder.parents[:2]]  # Kaldi's paths start two levels up, at the recipe
        self._folders = list(dict.fromkeys(filter(None, starts)))
        self._found: dict[str, str] = {}

    def file(self, reference: str) -> str:
        """The absolute path of a listed file, which need not exist. Windows' backslashes are understood."""
        if reference.startswith("/"):
            return reference
        if reference not in self._found:
            self._found[reference] = self._search(reference)
        return self._found[reference]

    def _search(self, reference: str) -> str:
        spellings = dict.fromkeys([os.path.expanduser(reference), reference.replace("\\", "/")])  # noqa: PTH111
        names, tried = [str(Path(spelling)) for spelling in spellings], []
        for folder in self._folders:
            for name in names:
                tried.append(os.path.join(folder, name))  # noqa: PTH118 (a Path for each would double the time)
                if file_state(tried[-1]):
                    return tried[-1]
        self._listing.watched.update(tried)  # it may yet turn up in any of these places
        return str(self._folders[0] / reference)

    def output_of(self, command: str, origin: str) -> str:
        """The file that `run_commands` will fill. The command runs in the folder that has most of its files."""
        require(
            self._command_outputs,
            f"{origin}: the audio comes from a shell command ({command}). "
            "If you trust this file, add corpus.allow_commands=true to run its commands",
        )
        words = [word.strip("'\"") for word in command.split()]
        named = {f: [str(f / w) for w in words if os.path.isfile(f / w)] for f in self._folders}  # noqa: PTH113
        folder = max(named, key=lambda folder: len(named[folder]))
        key = key_of(command, folder, [file_state(file) for file in named[folder]])
        output = f"{self._command_outputs}/{key[:2]}/{key}.wav"
        self._listing.watched.update(named[folder])
        self._listing.commands[output] = Command(command, folder)
        return output


def run_commands(commands: dict[str, Command], lock: Path) -> dict[str, str]:
    """Make those outputs that no earlier run has, and give the cause of each failure by output file."""

    def run(output: str) -> str | None:
        line, folder = commands[output]
        result = subprocess.run(line, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode or not result.stdout:
            message = " ".join(result.stderr.decode(errors="replace").split())[-200:]
            return f"`{line}` gave no audio (status {result.returncode}) {message}".strip()
        with written_whole(Path(output)) as scratch:
            scratch.write_bytes(result.stdout)
        return None

    with FileLock(lock):
        pending = [output for output in commands if not file_state(output)]
        causes = map_in_threads(run, pending, "Running audio commands")
        return {output: cause for cause, output in zip(causes, pending) if cause}
