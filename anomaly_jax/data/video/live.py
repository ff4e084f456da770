"""Reads frames from a stream's URL or from a local camera."""

import re
import time
from collections.abc import Generator

from anomaly_jax.data.video.frames import MAX_FRAME_PIXELS, Stamped, has_timestamps, pixels_of
from anomaly_jax.errors import UnreadableImage
from anomaly_jax.system.extras import import_extra

_TIMEOUT_SECONDS = 5
_OPTIONS = {
    "protocol_whitelist": "http,https,tls,tcp,udp,rtp,rtsp,rtsps,rtmp,srt,crypto",
    # Over UDP, a lost packet smears the picture, which would look like a defect.
    "rtsp_transport": "tcp",
    "max_pixels": str(MAX_FRAME_PIXELS),
}


def is_live(source: str) -> bool:
    """Whether it is a URL, or the number of a camera. A name such as 02 is rather a folder of frames.

    >>> [is_live(source) for source in ("rtsp://camera", "0", "12", "02", "a.mp4")]
    [True, True, True, False, False]
    """
    return bool(re.match(r"[a-zA-Z]\w+://|(0|[1-9]\d*)$", source))


def without_secrets(url: str) -> str:
    """Only the scheme, the host and the port. Cameras also take passwords in the path and in the query.

    >>> without_secrets("rtsp://admin:p@ss/word@10.0.0.5:554/live?password=x")
    'rtsp://10.0.0.5:554'
    """
    scheme, separator, rest = url.partition("://")
    if not separator:
        return url.rpartition("@")[2]
    # An "@" in the query is no end of a password, and what follows it may be secret too.
    if re.search(r"\?[^@]*=[^@]*@", rest):
        return f"{scheme}://…"
    return f"{scheme}://{re.split('[/?#&;]', rest.rpartition('@')[2])[0]}"


def live_name(source: str) -> str:
    return f"camera {source}" if source.isdecimal() else without_secrets(source)


def _camera_frames(number: int) -> Generator[Stamped, None, None]:
    import cv2  # slow to import

    camera = cv2.VideoCapture(number)
    try:
        while (grabbed := camera.read())[0]:
            yield time.monotonic(), grabbed[1][..., ::-1]
    finally:
        camera.release()
    raise UnreadableImage(f"camera {number}: it is not connected, or another program uses it")


def read_live(source: str) -> Generator[Stamped, None, None]:
    """Yields frames until the source ends. If it fails, this raises UnreadableImage, without any secret.

    A frame without a timestamp gets the time at which it arrives.
    """
    if source.isdecimal():
        yield from _camera_frames(int(source))
    av = import_extra("av", "video")
    try:
        with av.open(source, options=_OPTIONS, timeout=_TIMEOUT_SECONDS) as container:
            is_stamped, count = has_timestamps(container.streams.video[0]), 0
            for frame in container.decode(video=0):
                if not frame.is_corrupt:
                    yield frame.time if is_stamped else time.monotonic(), pixels_of(frame)
                    count += 1
        if count:
            return
        reason = "it holds no frames"
    except av.error.ExitError:
        reason = f"nothing came for {_TIMEOUT_SECONDS} seconds"
    except (av.FFmpegError, OSError, ValueError, IndexError) as error:
        # The error's full text holds the URL.
        reason = getattr(error, "strerror", None) or "it holds no video"
    raise UnreadableImage(f"{without_secrets(source)}: {reason}")
