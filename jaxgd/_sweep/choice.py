"""How a family of runs is advanced: where, in groups of what size, and in how many threads."""

import numpy as np

from jaxgd._data.placement import Placement
from jaxgd._objective.loss import NO_CONTEXT, Loss
from jaxgd._staging.per_run import map_marked
from jaxgd._staging.threads import cores
from jaxgd._sweep.compiled import CompiledGroups
from jaxgd._sweep.groups import Family, Groups
from jaxgd._sweep.on_host import GroupsOnHost
from jaxgd._sweep.pool import Pool
from jaxgd._sweep.runaways import Runaways

_WORKING_BYTES = 2**30  # of all the groups in hand
_ON_HOST_AT_MOST = 24  # parameters; NumPy is too slow at the matrices of more
# Operations in one value of a whole group's losses. With more, Python's overhead is long since
# hidden, and a larger group only makes the runs end in larger bursts.
_HOST_GROUP_FLOPS, _LARGEST_ON_HOST = 2**25, 2**15
_LARGEST_COMPILED = 128  # on a CPU, where a run that outlasts the others costs a whole group
# Runs, and parameters. Past this, reviews in NumPy would take longer than compiling them.
_REVIEWED_ON_HOST_AT_MOST = 256


def choose_groups(family: Family, pool: Pool, placement: Placement, most: int | None) -> Groups:
    """`most` is the user's limit on the runs in hand at once."""
    problem, start = map_marked(lambda marked: marked.like_one, (family.problem, family.start))
    count, size = len(family.runs), sum(leaf.size for leaf in start.params)
    is_plain_cpu = placement.platform == "cpu" and placement.mesh is None
    # The user's own Python may not be safe in threads.
    threads = cores() if is_plain_cpu and not problem.on_all_rows.has_callback else 1
    on_host = is_plain_cpu and problem.method.traits.steps_on_host and size <= _ON_HOST_AT_MOST

    widest = 0 if on_host else problem.on_all_rows.widest(problem.rows.count)
    run_bytes = 4 * (3 * widest + 32 * size + 8 * min(size, 256) ** 2)
    most = most or max(1, _WORKING_BYTES // run_bytes)
    threads = min(threads, most, count)
    largest = most // threads
    if on_host:
        flops = Loss(problem.on_all_rows, problem.rows, NO_CONTEXT).flops
        worthwhile = int(np.clip(_HOST_GROUP_FLOPS / max(flops, 1), 16, _LARGEST_ON_HOST))
        runaways = Runaways(pool, problem.rows.count, size) if family.may_give_up else None
        return GroupsOnHost(family, pool, placement, min(largest, worthwhile), threads, runaways)
    largest = min(largest, _LARGEST_COMPILED) if is_plain_cpu else largest
    groups = threads * -(-count // (threads * largest))
    devices = 1 if placement.mesh is None else placement.mesh.size
    lanes = -(-count // (groups * devices)) * devices
    reviews_on_host = is_plain_cpu and max(size, count) <= _REVIEWED_ON_HOST_AT_MOST
    return CompiledGroups(family, pool, placement, lanes, threads, reviews_on_host)
