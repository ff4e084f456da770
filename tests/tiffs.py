"""Writes the kinds of TIFF file that Pillow and OpenCV cannot write."""

import struct

import numpy as np

REDUCED = {254: 1}
MIN_IS_WHITE = {262: 0}
PLANAR = {284: 2}


def write_tiff(path, *pages, order="<"):
    """Each page is its pixels, and the tags that differ from the usual ones."""
    data = bytearray((b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 0))
    link = 4
    for pixels, changes in pages:
        pixels = np.atleast_3d(pixels)
        height, width, channels = pixels.shape
        strips = list(np.moveaxis(pixels, -1, 0)) if changes.get(284) == 2 else [pixels]
        offsets = []
        for strip in strips:
            offsets.append(len(data))
            data += strip.astype(pixels.dtype.newbyteorder(order)).tobytes()
        tags = {
            256: width,
            257: height,
            258: [8 * pixels.itemsize] * channels,
            259: 1,
            262: 2 if channels >= 3 else 1,
            273: offsets,
            277: channels,
            278: height,
            279: [strip.nbytes for strip in strips],
            339: [{"u": 1, "i": 2, "f": 3}[pixels.dtype.kind]] * channels,
        }
        entries = []
        for tag, value in sorted((tags | changes).items()):
            values = np.atleast_1d(value)
            kind, code = (4, "u4") if tag in (254, 273, 279, 330) else (3, "u2")
            packed = values.astype(order + code).tobytes()
            if len(packed) > 4:
                place = len(data)
                data += packed
                packed = struct.pack(order + "I", place)
            entries.append(struct.pack(order + "HHI4s", tag, kind, len(values), packed))
        struct.pack_into(order + "I", data, link, len(data))
        data += struct.pack(order + "H", len(entries)) + b"".join(entries) + bytes(4)
        link = len(data) - 4
    path.write_bytes(data)
    return path
