"""CMAN on images: their pixels as published, or their frozen features."""
