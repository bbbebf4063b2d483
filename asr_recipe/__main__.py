import sys

from asr_recipe.cli import main

if __name__ == "__main__":
    sys.exit(main())
