"""TFRecord files and tf.train.Example records."""
