"""Audio that a Kaldi wav.scp or a Lhotse manifest gives as the output of a shell command."""

import os
import subprocess
from pathlib import Path

from asr_recipe.data.manifests.audio_checks import file_state
from asr_recipe.data.parallel import map_in_threads
from asr_recipe.errors import require
from asr_recipe.files import key_of, written_whole


class Commands:
    """Runs each command once and keeps its output as a file, so that prepared manifests hold no commands."""

    def __init__(self, allowed: bool, work_dir: Path) -> None:
        self.allowed = allowed
        self.folder = work_dir / "data" / "command-audio"
        self.planned: dict[str, tuple[str, Path]] = {}  # output file: (command, working directory)
        self.inputs: set[str] = set()  # the files that the commands name

    def plan(self, command: str, folders: list[Path], origin: str) -> str:
        """The file that will hold the command's output. It runs in the first of `folders` that has its files."""
        require(
            self.allowed,
            f"{origin}: the audio comes from a shell command ({command}). "
            "If you trust this file, add corpus.allow_commands=true to run its commands",
        )
        words = [word.strip("'\"") for word in command.split()]
        named = {f: [str(f / word) for word in words if os.path.isfile(f / word)] for f in folders}  # noqa: PTH113
        folder = max(folders, key=lambda folder: len(named[folder]))
        self.inputs.update(named[folder])
        key = key_of(command, folder, [file_state(file) for file in named[folder]])
        output = str(self.folder / key[:2] / f"{key}.wav")
        self.planned[output] = command, folder
        return output

    def run(self) -> dict[str, str]:
        """Run what was planned, and give the cause of each failure by output file."""
        causes = map_in_threads(self._run_one, self.planned, "Running audio commands")
        return {output: cause for output, cause in zip(self.planned, causes) if cause}

    def _run_one(self, output: str) -> str | None:
        if Path(output).exists():
            return None
        command, folder = self.planned[output]
        result = subprocess.run(command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if result.returncode or not result.stdout:
            message = " ".join(result.stderr.decode(errors="replace").split())[-200:]
            return f"`{command}` gave no audio (status {result.returncode}) {message}".strip()
        with written_whole(Path(output)) as scratch:
            scratch.write_bytes(result.stdout)
        return None
