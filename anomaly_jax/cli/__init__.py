"""The command line that both methods share."""
