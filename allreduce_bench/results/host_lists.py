"""Host names in Slurm's range form."""

import re
from collections.abc import Iterable

_FOLDABLE = re.compile(r"[A-Za-z][\w.-]*|[\d.]+", re.ASCII)


def fold_hosts(names: Iterable[str]) -> str:
    """`node[1-3,7]`. A name that the form would read as an expression is left as it is."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    unique = dict.fromkeys(names)
    plain = [name for name in unique if _FOLDABLE.fullmatch(name)]
    # Only the last number is folded, since older Slurm releases take no more.
    folded = NodeSet.fromlist(plain, resolver=RESOLVER_NOGROUP)
    folded.fold_axis = [-1]
    others = [name for name in unique if not _FOLDABLE.fullmatch(name)]
    return ",".join(filter(None, [str(folded), *others]))
