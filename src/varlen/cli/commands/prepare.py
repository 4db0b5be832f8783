import sys
from contextlib import redirect_stderr
from typing import Annotated, Any

import typer


def _option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False
    )


def _column(help: str) -> Any:
    return _option("What to read", help, metavar="COL")


def prepare(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Paths or URLs, also globs.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The store to write: a path or a URL.")],
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help='A hub name, a folder, a tokenizer.json, or "bytes".'),
    ] = None,
    text: Annotated[str | None, _column("A text, with loss on every token.")] = None,
    prompt: Annotated[str | None, _column("A prompt, which carries no loss.")] = None,
    prompt_template: Annotated[
        str | None,
        _option("What to read", "A prompt of several columns: '{title}\\n{body}'.", metavar="S"),
    ] = None,
    completion: Annotated[str | None, _column("The prompt's completion.")] = None,
    separator: Annotated[
        str,
        _option("What to read", "Goes between the two; \\n and \\t are understood.", metavar="S"),
    ] = "",
    messages: Annotated[str | None, _column("A chat, with loss on the assistant's turns.")] = None,
    system: Annotated[str | None, _column("A system prompt for the chat or the prompt.")] = None,
    text_pair: Annotated[str | None, _column("A second text; with no --label, a match.")] = None,
    label: Annotated[str | None, _column("An integer, a float, a class or a list of them.")] = None,
    tokens: Annotated[str | None, _column('Ready ids, with a "labels" column if present.')] = None,
    chosen: Annotated[str | None, _column("The better of two answers: a text or a chat.")] = None,
    rejected: Annotated[str | None, _column("The worse one.")] = None,
    completions: Annotated[str | None, _column("A list of answers to the prompt.")] = None,
    rewards: Annotated[str | None, _column("A number for each of them.")] = None,
    choices: Annotated[str | None, _column("A list of choices, of which --label is right.")] = None,
    negatives: Annotated[str | None, _column("Texts that are no match, for --text-pair.")] = None,
    words: Annotated[str | None, _column("A list of words.")] = None,
    tags: Annotated[str | None, _column("A tag for each of them.")] = None,
    keep: Annotated[
        list[str] | None, _column("Also store this column of numbers. It may be repeated.")
    ] = None,
    label_type: Annotated[
        str | None, _option("Labels", "integer, float or class.", metavar="TYPE")
    ] = None,
    classes: Annotated[
        str | None,
        _option(
            "Labels", "Names in order (a,b,c), or a store to share them with.", metavar="NAMES"
        ),
    ] = None,
    chat_template: Annotated[
        str | None,
        _option("Tokens", "A Jinja template, in place of the tokenizer's.", metavar="FILE"),
    ] = None,
    chat_template_kwargs: Annotated[
        str | None,
        _option("Tokens", """Its variables: '{"enable_thinking": false}'.""", metavar="JSON"),
    ] = None,
    eos: Annotated[bool, _option("Tokens", "Append the end token (the default).")] = True,
    parse_special_tokens: Annotated[
        bool,
        _option(
            "Tokens", "Read a special token's spelling as that token.", "--parse-special-tokens"
        ),
    ] = False,
    format: Annotated[
        str | None,
        _option(
            "Files",
            "json, csv, parquet, arrow, excel, conll, conllu, lines or files.",
            "--format",
            metavar="KIND",
        ),
    ] = None,
    encoding: Annotated[
        str | None, _option("Files", "For files that are not Unicode: cp1252, say.", metavar="NAME")
    ] = None,
    delimiter: Annotated[
        str | None, _option("Files", "A table's separator.", metavar="CHAR")
    ] = None,
    quotes: Annotated[
        bool | None, _option("Files", "Whether a table's fields may be quoted.")
    ] = None,
    no_header: Annotated[
        bool,
        _option(
            "Files", "A table has no header: its columns are 0, 1, 2 and so on.", "--no-header"
        ),
    ] = False,
    sheet: Annotated[
        str | None, _option("Files", "A workbook's sheet, if it has several.", metavar="NAME")
    ] = None,
    on_error: Annotated[
        str, typer.Option(metavar="stop|skip", help="What a bad row does.")
    ] = "stop",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a store that differs.")
    ] = False,
    shard_mb: Annotated[
        float, typer.Option(metavar="N", help="MiB of input for each shard, roughly.")
    ] = 32,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only errors.")] = False,
) -> None:
    """Tokenize files into a store. Without named columns, usual names are looked for."""
    options = with_escapes_read(dict(locals()))
    import varlen

    # Here the summary is the result, so it goes to stdout.
    with redirect_stderr(sys.stdout):
        varlen.prepare(**options)


def with_escapes_read(flags: dict[str, Any]) -> dict[str, Any]:
    from varlen.data.spelling import unescape

    names = ("separator", "delimiter", "prompt_template")
    return flags | {name: flags[name] and unescape(flags[name]) for name in names}
