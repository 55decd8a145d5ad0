"""Support for the tests of the training frameworks."""
