"""Work on two blocks at once, each with half of torch's threads.

A block takes thousands of short operations. Dividing each of them among all cores gains little, and can even
lose. Only two run at once, since each needs its own memory and all share Python's interpreter lock.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

Value = TypeVar("Value")


def two_abreast(function: Callable[[Tensor], Value], blocks: Iterable[Tensor]) -> Generator[Value]:
    """`map`, without gradients. Blocks are drawn on the caller's thread, at most two ahead of the one it has.

    The caller too has half the threads until the generator is closed.
    """
    share, inferring = max(1, torch.get_num_threads() // 2), torch.is_inference_mode_enabled()

    def limit() -> threadpool_limits:
        torch.get_num_threads()  # torch sets a thread's count at its first use, which would undo the limit
        return threadpool_limits(share, "openmp")  # for this thread alone, unlike `torch.set_num_threads`

    def work(block: Tensor) -> Value:
        with torch.inference_mode(inferring), torch.no_grad():
            return function(block)

    pool, begun = ThreadPoolExecutor(2, initializer=limit), deque[Future[Value]]()
    try:
        with limit():
            for block in blocks:
                begun.append(pool.submit(work, block))
                if len(begun) > 2:
                    yield begun.popleft().result()
            while begun:
                yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
