"""The commands of `python -m mkldnn_bn`."""
