"""Reads classes, labels and masks from the way in which folders are laid out."""
