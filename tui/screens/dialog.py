"""A screen over the browser."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from textual.await_complete import AwaitComplete
from textual.screen import ModalScreen

T = TypeVar("T")


class Dialog(ModalScreen[T]):
    """It closes once, and closes only itself.

    Textual's `dismiss` pops whichever screen is on top, which a second quick key or a write that
    ends late would find to be another.
    """

    _close_on_return: Callable[[], object] | None = None

    def dismiss(self, result: T | None = None) -> AwaitComplete:
        if self.is_active:
            return super().dismiss(result)
        self._close_on_return = partial(self.dismiss, result)
        return AwaitComplete()

    def on_screen_resume(self) -> None:
        if self._close_on_return:
            self._close_on_return()
