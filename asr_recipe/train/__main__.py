"""Stage 4 alone, for torchrun: `torchrun ... -m asr_recipe.train recipe=librispeech`."""

import sys

from asr_recipe.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", "--stage", "4", "--stop-stage", "4", *sys.argv[1:]]))
