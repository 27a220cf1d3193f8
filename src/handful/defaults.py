"""Defaults that the command line shows without importing torch."""

ENCODER = "vit_small_patch14_dinov2.lvd142m"
HEAD = "hellinger"
EPSILON = 2 / 255  # Of attacks on the classifier.
REPORT_ATTACK_COUNT = 40
PORT = 8470
MAX_IMAGE_SIZE = 2048
