"""The commands and their flags. Each imports what it runs, so that help and mistakes are answered at once."""
