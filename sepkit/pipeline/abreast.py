"""Work on two blocks at once, each with half of torch's threads.

A block takes thousands of short operations. Dividing each of them among all cores gains little, and can even
lose. Only two run at once, since each needs its own memory and all share Python's interpreter lock.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from threadpoolctl import threadpool_limits


def two_abreast[Block, Value](function: Callable[[Block], Value], blocks: Iterable[Block]) -> Generator[Value]:
    """`map`, without gradients. Blocks are drawn on the caller's thread, at most two ahead of the one it has."""
    share, inferring = max(1, torch.get_num_threads() // 2), torch.is_inference_mode_enabled()

    def limit() -> None:
        torch.get_num_threads()  # torch sets a thread's count at its first use, which would undo the limit
        threadpool_limits(share, "openmp")  # for this thread alone, unlike `torch.set_num_threads`

    def work(block: Block) -> Value:
        with torch.inference_mode(inferring), torch.no_grad():
            return function(block)

    pool, begun = ThreadPoolExecutor(2, initializer=limit), deque[Future[Value]]()
    try:
        for block in blocks:
            begun.append(pool.submit(work, block))
            if len(begun) > 2:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
