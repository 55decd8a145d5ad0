"""The operators for image, audio and video files."""
