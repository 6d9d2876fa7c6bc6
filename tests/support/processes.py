"""Runs a function on several ranks, each in a process of its own."""

import os
import sys

import torch


def _run(rank, function, *arguments):
    function(rank, *arguments)
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can outlive a device mesh, and would abort the interpreter.


def spawn(function, arguments, nprocs):
    torch.multiprocessing.spawn(_run, (function, *arguments), nprocs=nprocs)
