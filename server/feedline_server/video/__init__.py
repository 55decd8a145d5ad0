"""The implementation of decode_video. It is imported when such a node is first planned."""
