"""The implementation of decode_image and probe_image. It is imported when such a node is first planned."""
