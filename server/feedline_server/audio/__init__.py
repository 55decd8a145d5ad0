"""The implementation of decode_audio and probe_audio. It is imported when such a node is first planned."""
