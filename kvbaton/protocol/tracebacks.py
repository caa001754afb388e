"""Tracebacks for the log of a process that handles prompts."""

import traceback


def without_messages(error: BaseException) -> str:
    """The frames and types of an error and its causes. A message may quote whatever was being worked on."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        inner = link.exceptions[0] if isinstance(link, BaseExceptionGroup) else link.__context__
        link = link.__cause__ or inner
    return "\n\nThe above exception was the direct cause of the following exception:\n\n".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(each.__traceback__))}"
        + type(each).__name__
        for each in reversed(chain)
    )
