"""The benchmark harness, behind `python -m mkldnn_bn bench` and the longer runs."""
