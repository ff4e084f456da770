"""The file suffixes that tell what a file holds, in lower case."""

VIDEO_SUFFIXES = {".264", ".265", ".3g2", ".3gp", ".asf", ".avc", ".avi", ".dav", ".divx", ".dv", ".f4v"}
VIDEO_SUFFIXES |= {".flv", ".h264", ".h265", ".hevc", ".ivf", ".m1v", ".m2t", ".m2ts", ".m2v", ".m4v"}
VIDEO_SUFFIXES |= {".mj2", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"}
VIDEO_SUFFIXES |= {".nut", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm", ".wmv", ".y4m"}

# A camera often saves one of these beside the JPEG of the same shot.
CAMERA_RAW_SUFFIXES = {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc"}
CAMERA_RAW_SUFFIXES |= {".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"}
CAMERA_RAW_SUFFIXES |= {".rwl", ".sr2", ".srf", ".srw", ".x3f"}

# These cannot be read. They are listed all the same, so that each is named as unreadable.
UNSUPPORTED_IMAGE_SUFFIXES = CAMERA_RAW_SUFFIXES | {".bpg", ".czi", ".dcm", ".dicom", ".dpx", ".exr", ".hdp"}
UNSUPPORTED_IMAGE_SUFFIXES |= {".hdr", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".nd2", ".nii", ".wdp"}

# Notes, labels, settings and models, which often lie among the inputs and are never inputs themselves.
CLUTTER_SUFFIXES = {".aae", ".bat", ".cfg", ".csv", ".db", ".doc", ".docx", ".htm", ".html", ".ini", ".ipynb"}
CLUTTER_SUFFIXES |= {".json", ".jsonl", ".lnk", ".log", ".m", ".md", ".md5", ".onnx", ".pdf", ".py", ".rst"}
CLUTTER_SUFFIXES |= {".safetensors", ".sh", ".sha256", ".sqlite", ".sqlite-journal", ".sqlite-shm"}
CLUTTER_SUFFIXES |= {".sqlite-wal", ".srt", ".toml", ".tsv", ".txt", ".url", ".xls", ".xlsx", ".xml", ".xmp"}
CLUTTER_SUFFIXES |= {".yaml", ".yml"}
