"""`keen-attn info`: versions, GPUs, the kernel that each operator would get, and the cache."""

from argparse import Namespace

import torch

from keen_attn.cli.catalog import KERNELS
from keen_attn.cli.report import print_versions
from keen_attn.cli.site import device_name, kernels_of, reasons_against_kernel
from keen_attn.runtime import cache


def run(options: Namespace) -> int:
    print_versions()

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        print("GPU: none found")
    for device in gpus or [torch.device("cpu")]:
        print(f"\nOn {device_name(device)}, for bf16 at the sizes of `keen-attn check`:")
        for operator in KERNELS:
            reasons = reasons_against_kernel(operator, device)
            lines = [f"torch: {'; '.join(reasons)}"] if reasons else kernels_of(operator, device)
            for place, line in enumerate(lines):
                print(f"  {'' if place else operator:16}{'' if reasons else 'cute: '}{line}")

    sizes = [entry.stat().st_size for entry in cache.directory().glob("*/*.o")]
    print(f"\nCache: {cache.directory()}, {len(sizes)} kernels in {sum(sizes) / 2**20:.1f} MiB")
    return 0
