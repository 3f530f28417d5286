"""The subcommands of `gradwatch`. None imports torch until it runs."""
