"""Eight spawned processes meet a cold cache at once: plainly, from threads and while compiling."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import complexnorm as cn
from complexnorm import ops


def whiten(x):
    return ops.complex_batch_norm(x, None, None, training=True, layout="last")


def from_threads(x):
    with ThreadPoolExecutor(4) as pool:
        return torch.cat(list(pool.map(whiten, [x] * 4)))


def while_compiling(x):
    def backend(graph, inputs):
        assert "complexnorm._normalize" in graph.code
        return graph

    return torch.compile(whiten, fullgraph=True, backend=backend)(x)


def work(first_use, barrier):
    x = torch.randn(500, 1, 2) @ torch.tensor([[2.0, 1.0], [0.0, 0.5]])
    barrier.wait()
    covariance = first_use(x)[:, 0].T.cov(correction=0)
    torch.testing.assert_close(covariance, torch.eye(2), atol=1e-3, rtol=0)
    sys.stdout.write(f"{first_use.__name__} {cn.build_info()['source']}\n")


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    uses = [from_threads, while_compiling, *[whiten] * 6]
    barrier = context.Barrier(len(uses))
    workers = [context.Process(target=work, args=(use, barrier)) for use in uses]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
