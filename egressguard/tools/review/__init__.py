"""Reading the log: summaries, replay, `learn` and the review page."""
