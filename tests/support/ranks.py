"""Real processes in one group on the loopback interface, started once and given many jobs."""

import datetime
import multiprocessing.connection
import os
import sys
import traceback

import torch
import torch.distributed as dist

from support.gpu import prepare_gpu

TIMEOUT = 60


def _serve(rank, size, device, store, pipe):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        prepare_gpu()
    # NCCL needs a GPU for each rank. Gloo takes CUDA tensors too.
    backend = "nccl" if device == "cuda" and torch.cuda.device_count() >= size else "gloo"
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while job := pipe.recv():
        function, arguments, keywords = job
        torch.manual_seed(0)
        try:
            pipe.send((function(device, *arguments, **keywords), None))
        except BaseException:
            pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))


def in_one_graph(device):
    """Ranks that share a GPU use Gloo, and then SyncBatchNorm runs between compiled graphs."""
    return device == "cpu" or not dist.is_initialized() or dist.get_backend() == "nccl"


class Ranks:
    def __init__(self, size, device, folder):
        self.size, self.device, self.folder = size, device, folder
        self.processes, self.pipes, self.starts = [], [], 0

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.starts += 1
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self.device, self.folder / f"store{self.starts}", theirs
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, *arguments, survivors=None, **keywords):
        """What `function(device, ...)` returns on each rank, or on the first `survivors`."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments, keywords))
        results, waiting = {}, self.pipes[:survivors]
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, 5 * TIMEOUT)
                assert ready, "the ranks hang"
                waiting.remove(pipe := ready[0])
                results[pipe], error = pipe.recv()
                assert error is None, error
        except BaseException:
            self.stop()  # They may be out of step.
            raise
        return [results[pipe] for pipe in self.pipes[:survivors]]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []
