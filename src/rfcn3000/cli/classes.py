"""The ``rfcn3000 classes`` subcommand."""

from argparse import ArgumentParser, Namespace

from rfcn3000.cli.options import print_diagnostic
from rfcn3000.vocabulary.lookup import ClassNameResolver
from rfcn3000.vocabulary.search import format_synset, search_synsets
from rfcn3000.vocabulary.spelling import normalize_class_name
from rfcn3000.vocabulary.table import Synset, get_default_classes, get_named_lists, get_synsets

HELP = "show the class that a word selects, and search the vocabulary"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "query", nargs="*", help="a word, part of a name, a WordNet id or a named list (default: list all)"
    )


def run(arguments: Namespace) -> int:
    query = " ".join(arguments.query)
    if named_list := get_named_lists().get(normalize_class_name(query)):
        lines = [f"{wnid}  {name}" for name, wnid in named_list.items()]
    elif query:
        lines = _format_search_results(query)
    else:
        lines = [_format_line(get_synsets()[wnid]) for wnid in get_default_classes().values()]
    print("\n".join(lines))
    return 0


def _format_search_results(query: str) -> list[str]:
    """Format the class that ``query`` selects, then its other matches. If it selects none, report why."""
    matches = search_synsets(query)
    try:
        selected = get_synsets()[ClassNameResolver(get_default_classes()).resolve_name(query).id]
    except ValueError as error:
        if not matches:
            raise
        print_diagnostic(error)
        return list(map(_format_line, matches))
    other_lines = [_format_line(synset) for synset in matches if synset is not selected]
    return [f"{_format_line(selected)}  <- {query!r} selects this class", *other_lines]


def _format_line(synset: Synset) -> str:
    return format_synset(synset) + ("" if synset.tier == "default" else "  (when listed)")
