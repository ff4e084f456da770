"""Files, progress bars and optional packages: what every other layer needs from the machine."""
