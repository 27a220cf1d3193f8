"""An HTML report on the accuracy, robustness and calibration of a classifier."""
