"""The `itemfold` command, one module a subcommand."""
