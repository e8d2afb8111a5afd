"""Runs a command as this rank, while a torch process group uses the same store."""

import subprocess
import sys

import torch.distributed as dist

dist.init_process_group("gloo")
subprocess.run(sys.argv[1:], check=True)
dist.barrier(dist.new_group())
dist.destroy_process_group()
