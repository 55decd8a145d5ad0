"""What the decoders of images, audio and video share."""
