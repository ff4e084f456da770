"""Reads video files, folders of frames and their labels."""
