"""Decodes chosen frames of a video, starting at the keyframe before each."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import av

from feedline_server.common.settings import Settings
from feedline_server.media.containers import make_codec_error, read_packets
from feedline_server.media.errors import CorruptMediaError

#: Takes a frame's index and the frame.
type FrameConsumer = Callable[[int, Any], None]


class VideoFile:
    """Frames are numbered in the order in which they are shown."""

    def __init__(self, container: Any, limits: Settings) -> None:
        is_cover = av.stream.Disposition.attached_pic
        stream = next((stream for stream in container.streams.video if not stream.disposition & is_cover), None)
        if stream is None:
            raise CorruptMediaError("has no video stream")
        if (codec := stream.codec_context) is None:
            raise make_codec_error()
        self.pixel_count = codec.width * codec.height
        description = f"is {codec.width} by {codec.height}: its pixel count is"
        limits.enforce_limit("max_image_pixels", self.pixel_count, description)
        codec.thread_count = 1
        # By default the decoders conceal damage. The size in the header does not bind the frames.
        codec.options = {"err_detect": "explode", "max_pixels": str(min(limits.max_image_pixels, 2**31 - 1))}
        self._codec, self._packets = codec, read_packets(container, stream)
        self._times = times = [packet.pts for packet in self._packets]
        # AVI stores only the decoding order.
        is_reordered_avi = container.format.name == "avi" and codec.has_b_frames
        self._has_times = not is_reordered_avi and None not in times and len(set(times)) == len(times)
        self._keyframes = [index for index, packet in enumerate(self._packets) if packet.is_keyframe] or [0]
        # A file that was cut without encoding it again may begin with packets that are not shown or cannot be decoded.
        first = self._keyframes[0]
        self._shown = [index for index in range(first, len(times)) if not self._packets[index].is_discard]
        if self._has_times:
            self._shown = sorted(
                (index for index in self._shown if times[index] >= times[first]), key=times.__getitem__
            )
        if not self._shown:
            raise CorruptMediaError("has no video frames")
        self.frame_count = len(self._shown)

    def decode_frames(self, frame_indices: Sequence[int], consume: FrameConsumer) -> None:
        """Calls `consume` at least once for each of the distinct, ascending `frame_indices`."""
        if not self._has_times:
            return self._decode_by_counting(frame_indices, consume)
        targets = {self._times[self._shown[index]]: index for index in frame_indices}
        ranges = self._find_packet_ranges(sorted(self._shown[index] for index in frame_indices))
        try:
            self._decode_ranges(ranges, dict(targets), consume)
        except av.error.InvalidDataError, CorruptMediaError:
            # A keyframe of an open group of pictures is followed by frames that refer to the previous group.
            self._codec.flush_buffers()
            self._decode_ranges([range(self._keyframes[0], ranges[-1].stop)], targets, consume)

    def _find_packet_ranges(self, packet_indices: list[int]) -> list[range]:
        """Returns disjoint ranges that each begin at a keyframe, and that together contain `packet_indices`."""
        ranges: list[range] = []
        for index in packet_indices:
            keyframe = bisect_right(self._keyframes, index) - 1
            while keyframe and self._times[self._keyframes[keyframe]] > self._times[index]:
                keyframe -= 1
            start = self._keyframes[keyframe]
            while ranges and ranges[-1].stop > start:
                start = min(start, ranges.pop().start)
            ranges.append(range(start, index + 1))
        return ranges

    def _decode_ranges(self, ranges: list[range], targets: dict[int, int], consume: FrameConsumer) -> None:
        """`targets` has the index of each frame to decode, by timestamp. It is emptied."""
        codec = self._codec
        can_skip = codec.name == "h264"  # In HEVC, higher temporal layers may refer to a "non-reference" frame.
        for packet_range in ranges:
            for packet in [*self._packets[packet_range.start : packet_range.stop], None]:
                if can_skip and packet is not None:
                    codec.skip_frame = "DEFAULT" if packet.pts in targets else "NONREF"
                for frame in codec.decode(packet):
                    if frame.pts in targets:
                        consume(targets.pop(frame.pts), frame)
            codec.flush_buffers()
        if targets:
            raise CorruptMediaError(f"is a corrupt video: frame {min(targets.values()):,} cannot be decoded")

    def _decode_by_counting(self, frame_indices: Sequence[int], consume: FrameConsumer) -> None:
        """A packet may stand for a repeated frame and give none, so the last frame replaces any that are missing."""
        pending, frame = [*reversed(frame_indices)], None
        packets = [*self._packets[self._keyframes[0] :], None]
        for index, frame in enumerate(frame for packet in packets for frame in self._codec.decode(packet)):
            if index == pending[-1]:
                consume(pending.pop(), frame)
                if not pending:
                    return
        if frame is None:
            raise CorruptMediaError("is a corrupt video: no frame can be decoded")
        for index in pending:
            consume(index, frame)
