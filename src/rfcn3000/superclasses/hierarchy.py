"""Find the superclass of a class that a map lacks, through the hierarchy of WordNet."""

from collections import Counter
from collections.abc import Mapping

from rfcn3000.vocabulary.table import get_hypernyms, get_hyponyms


def find_related_superclass(wnid: str, superclass_by_wnid: Mapping[str, int]) -> int | None:
    """Look up a class, else its hyponyms, else its hypernyms.

    Args:
        wnid: The class's WordNet id.
        superclass_by_wnid: The classes of a map that have a WordNet id.

    Returns:
        Its own superclass, else the most common among its hyponyms, else its most specific hypernym's, else None.
    """
    if wnid not in superclass_by_wnid:
        counts = Counter(superclass_by_wnid[key] for key in get_hyponyms(wnid) if key in superclass_by_wnid)
        if counts:
            return counts.most_common(1)[0][0]
    return next((superclass_by_wnid[key] for key in get_hypernyms(wnid) if key in superclass_by_wnid), None)
