"""Runs a command under torchrun, and saves this process's batches, weights and number of writes."""

import os
import sys

import torch

from handful._utils import tensor_file
from handful.cli.main import run
from handful.training.learner import Learner

record = {"labels": [], "write_count": 0}
forward, write_tensor_file = Learner.forward, tensor_file.write_tensor_file


def record_forward(learner, stage, batch, *views):
    record["labels"].append(batch.labels)
    record["weights"] = list(learner.parameters())
    return forward(learner, stage, batch, *views)


def record_write(*arguments):
    record["write_count"] += 1
    write_tensor_file(*arguments)


Learner.forward, tensor_file.write_tensor_file = record_forward, record_write
try:
    run(sys.argv[2:])
finally:
    torch.save(record, f"{sys.argv[1]}/{os.environ['RANK']}.pt")
