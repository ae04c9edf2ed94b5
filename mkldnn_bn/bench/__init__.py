"""The benchmark harness, behind `compare`, `python -m mkldnn_bn bench` and the longer runs."""
