"""Rebuild the class table, the named lists and the lexicon: python -m recipes.vocabulary DATA"""

import argparse
from pathlib import Path

from recipes.vocabulary.class_table import TableBuilder
from recipes.vocabulary.lexicon import LexiconBuilder

WORDNET_DIRECTORY = Path("/usr/share/wordnet")
OUTPUT_DIRECTORY = Path(__file__).parents[2] / "src/rfcn3000/vocabulary"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains classes/")
    parser.add_argument("--wordnet", type=Path, default=WORDNET_DIRECTORY, help="the WordNet 3.0 dict directory")
    arguments = parser.parse_args()
    table = TableBuilder(arguments.data / "classes", arguments.wordnet)
    lexicon = LexiconBuilder(table, arguments.data / "classes/lvis.json", arguments.wordnet)
    for file_name, content in (table.build_files() | lexicon.build_files()).items():
        (OUTPUT_DIRECTORY / file_name).write_text(content)
    print(f"{len(table.default_ids)} default classes of {len(table.table_ids)}")


if __name__ == "__main__":
    main()
