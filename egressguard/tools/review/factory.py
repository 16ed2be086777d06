"""What the commands hand to a guard, so that it can serve the review page without importing tools/."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from egressguard.serve.control import Control
    from egressguard.serve.page import ReviewPage


def make_page(guard: "Control", token: str | None) -> "ReviewPage":
    # Most runs have no admin address, and tests/sandbox/test_run_start.py holds that they do not load this.
    from egressguard.tools.review.routes import PageRoutes

    return PageRoutes(guard, token)
