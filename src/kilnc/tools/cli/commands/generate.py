"""`kilnc generate`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

import kilnc
from kilnc.tools.cli import options


def generate(
    model: Annotated[str, typer.Argument(help="A folder, a file in one, or an hf:// address.")],
    prompt: Annotated[
        str, typer.Option(help="The user's message, or with --raw text to continue.")
    ],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among so many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample within this probability.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this text. Repeatable.")] = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Generate text with a language model."""
    from kilnc.api.generation.text import stop_strings, until_stop

    stops, generator = stop_strings(stop), kilnc.TextGenerator(model, threads=threads)
    tokenizer, messages = generator.tokenizer, {"system": system, "user": prompt}
    chat = [{"role": role, "content": text} for role, text in messages.items() if text is not None]
    is_chat = system is not None or (not raw and tokenizer.chat_template is not None)
    if raw and is_chat:
        raise kilnc.InputError("A system message needs the chat template. Leave out --raw.")
    ids, times = tokenizer.encode(chat if is_chat else prompt), [time.perf_counter()]
    tokens = _timed(generator.generate_ids(ids, max_tokens, temperature, top_k, top_p, seed), times)
    for piece in until_stop(tokenizer.decode(ids, tokens), stops):
        print(piece, end="", flush=True)
    print(flush=True)
    print(_rates(len(ids), times), file=sys.stderr)


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _rates(prompt: int, times: list[float]) -> str:
    """`times` has the start, and then the moment of each token."""
    start, *made = times
    first = f" at {prompt / (made[0] - start):.0f} tokens/s" if made else ""
    later = f" at {(len(made) - 1) / (made[-1] - made[0]):.1f} tokens/s" if made[1:] else ""
    return f"Prompt: {prompt} tokens{first}. Generated: {len(made)} tokens{later}."
