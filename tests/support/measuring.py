"""What a test of memory puts before the code that it runs in a new process."""

MEASURING = """
        import ctypes, os, random, resource, sys, warnings, pytest, torch, mkldnn_bn
        from torch import nn
        # A fixed M_MMAP_THRESHOLD keeps glibc's own heap from adding noise.
        ctypes.CDLL(None).mallopt(-3, 128 << 10)
        def megabytes(name, file="status"):
            return int(open(f"/proc/self/{file}").read().split(f"{name}:")[1].split()[0]) / 1024
        def limit_address_space(more):
            limit = int((megabytes("VmSize") + more) * 2**20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        def block(mebibytes):
            return torch.ones(mebibytes << 20, dtype=torch.uint8)
        def as_after_a_step(mebibytes):
            # The arena recycles a very large block only once one of its size has come back.
            with mkldnn_bn.enable():
                torch.empty(mebibytes << 20, dtype=torch.uint8)
"""
