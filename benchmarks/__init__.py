"""Measures torch_dnnl_norm beside its peers. Run `python -m benchmarks --help`."""
