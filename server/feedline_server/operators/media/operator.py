"""The node classes of this package, for the registry."""

from feedline_server.operators.media.audio import DecodeAudio, ProbeAudio
from feedline_server.operators.media.decode_image import DecodeImage, ProbeImage
from feedline_server.operators.media.decode_video import DecodeVideo
from feedline_server.operators.media.load_files import LoadFiles

__all__ = ["DecodeAudio", "DecodeImage", "DecodeVideo", "LoadFiles", "ProbeAudio", "ProbeImage"]
