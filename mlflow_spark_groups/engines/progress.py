"""The progress bar of a job. Groups differ in size, so the share done and the time left go by rows."""

from __future__ import annotations

from tqdm.auto import tqdm


class Progress(tqdm):
    """Shows nothing if ``label`` is None."""

    def __init__(self, label: str | None, rows: int) -> None:
        self.groups = 0
        layout = "{l_bar}{bar}| {elapsed} so far, {remaining} left{postfix}"
        super().__init__(
            desc=label, total=rows, disable=not label, bar_format=layout, smoothing=0, miniters=0
        )

    def advance(self, groups: int, rows: int) -> None:
        self.groups += groups
        if self.groups and not self.disable:
            self.set_postfix_str(f"{self.groups:,} groups done", refresh=False)
        self.update(rows)
