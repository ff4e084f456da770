"""The file suffixes that tell what a file holds, in lower case."""

VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .asf .avc .avi .dav .divx .dv .f4v .flv .h264 .h265 .hevc .ivf .m1v .m2t .m2ts .m2v "
    ".m4v .mj2 .mjpeg .mjpg .mkv .mod .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogv .qt .rm .rmvb .tod .ts .vob "
    ".webm .wmv .y4m".split()
)

CAMERA_RAW_SUFFIXES = frozenset(
    ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .iiq .kdc .mef .mos .mrw .nef .nrw .orf .pef .raf .raw .rw2 "
    ".rwl .sr2 .srf .srw .x3f".split()
)
"""A camera often saves one of these beside the JPEG of the same shot."""

UNSUPPORTED_IMAGE_SUFFIXES = CAMERA_RAW_SUFFIXES | frozenset(
    ".bpg .czi .dcm .dicom .dpx .exr .hdp .hdr .heic .heif .hif .jxl .jxr .nd2 .nii .wdp".split()
)
"""Images that cannot be read. They are listed all the same, so that each is named as unreadable."""
