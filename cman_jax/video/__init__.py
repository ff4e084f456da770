"""CMAN on video: clips of pixels as published, or the motion around each cell of a grid."""
