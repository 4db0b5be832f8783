"""Renders conversations in forked processes, since a template is Python and holds the GIL."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from varlen.data.prepare.tokenizer.chat import ChatRenderer, RenderedChats
from varlen.data.prepare.tokenizer.chat_messages import ChatColumns

RenderAll = Callable[[list[ChatColumns]], RenderedChats]

_renderer: ChatRenderer  # Of this process, if it is a worker.


@contextmanager
def rendering(renderer: ChatRenderer, workers: int) -> Iterator[RenderAll]:
    """Enter this before taking a unit's lock, or the workers would hold that lock too."""
    if workers < 2 or multiprocessing.current_process().daemon:
        yield renderer.render_all
        return
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, forking, _become_worker, (renderer,)) as pool:
        with warnings.catch_warnings():
            # About other threads' locks, none of which rendering needs.
            warnings.simplefilter("ignore", DeprecationWarning)
            pool.submit(int).result()  # The first task forks them all.

        def render_all(chats: list[ChatColumns]) -> RenderedChats:
            try:
                # By column, since pickle calls Python for each named tuple.
                return pool.submit(_render_all, list(zip(*chats, strict=True))).result()
            except RecursionError:  # Some row is too deep for pickle, and is found here.
                return renderer.render_all(chats)

        yield render_all


def _become_worker(renderer: ChatRenderer) -> None:
    global _renderer
    _renderer = renderer
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _render_all(columns: list[tuple[Any, ...]]) -> RenderedChats:
    return _renderer.render_all(list(map(ChatColumns._make, zip(*columns, strict=True))))
