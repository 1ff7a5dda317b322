"""The command-line interface.

Each subcommand is a module with a ``HELP`` string, ``add_arguments(parser)``, and ``run(arguments)``, which takes the
parsed arguments and returns the exit status. Only ``run`` may import torch, so that ``--help`` starts quickly.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

import rfcn3000
from rfcn3000.cli import add_class, check, classes, detect, evaluate, export, index, search, superclasses, track, train
from rfcn3000.cli.options import print_diagnostic
from rfcn3000.utils.terminal import EscapingStream, escape_control_characters

_COMMANDS = {
    "detect": detect,
    "track": track,
    "index": index,
    "search": search,
    "classes": classes,
    "superclasses": superclasses,
    "check": check,
    "train": train,
    "add-class": add_class,
    "evaluate": evaluate,
    "export": export,
}


class _ArgumentParser(argparse.ArgumentParser):
    """Prints a usage error as one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_control_characters(message)} (see {self.prog} --help)\n")


def create_parser() -> argparse.ArgumentParser:
    """Create the parser for all subcommands.

    Returns:
        A parser whose result has the selected subcommand's function as ``run``.
    """
    parser = _ArgumentParser(prog="rfcn3000", description=rfcn3000.__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.HELP)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Warnings and expected errors are printed to stderr without a traceback.

    Args:
        argv: The arguments after the program name. The default is ``sys.argv[1:]``.

    Returns:
        The exit status: 0 on success, 1 on error, and 130 on KeyboardInterrupt.
    """
    arguments = create_parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stdout and EscapingStream(sys.stdout)):
            warnings.showwarning = lambda message, *_, **__: print_diagnostic(message)
            return int(arguments.run(arguments))
    except BrokenPipeError:  # As in `rfcn3000 classes | head`. Redirect stdout so that the flush at exit succeeds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError) as error:
        print_diagnostic(error)
    except KeyboardInterrupt:
        return 130
    return 1
