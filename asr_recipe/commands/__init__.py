"""The subcommands of asr-recipe. Each imports PyTorch only when it runs, so that --help is quick."""
