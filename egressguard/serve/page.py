"""What serving needs of the review page. The page lives in tools/, which serving may not import."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from egressguard.log.kept import KeptRefusals
    from egressguard.serve.control import Control


class ReviewPage(Protocol):
    token: str
    kept: "KeptRefusals"

    @property
    def path(self) -> str: ...

    def close(self) -> None: ...


# Adds the page to a guard's admin address. After a restart it is given the token that the page had before.
type PageFactory = Callable[[Control, str | None], ReviewPage]
