"""One module for each subcommand of `parity`. None imports torch until it runs."""
