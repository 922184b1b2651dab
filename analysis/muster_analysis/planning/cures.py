"""The search for variables under which the rehearsal passes.

A failed trial can cost a whole deadline and a passed one only seconds. So the search follows the
symptom while there is one, then tries P2P, then every cure at once, and takes away each that is
not needed.

It is written as a plain procedure over `trial`, and replayed from the start each time: it runs
until it needs a result that is not known yet, and that is the next rehearsal.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from muster_analysis.findings import recognising
from muster_analysis.findings.known_failures import CURES, KNOWN_FAILURES
from muster_analysis.planning import p2p
from muster_analysis.planning.subset import links_among
from muster_proto import hardware_pb2 as hw
from muster_proto.links import has_efa

Env = dict[str, str]

NVLS = "NCCL_NVLS_ENABLE"
CUMEM_HOST = "NCCL_CUMEM_HOST_ENABLE"
GPUDIRECT = "NCCL_NET_GDR_LEVEL"
SHM = "NCCL_SHM_DISABLE"
INFINIBAND = "NCCL_IB_DISABLE"
# A network plugin, as EFA's is, ignores NCCL_IB_DISABLE.
NETWORK = "NCCL_NET"
MNNVL = "NCCL_MNNVL_ENABLE"
VISIBLE = "CUDA_VISIBLE_DEVICES"

_MAY_BE_P2P = (
    hw.REHEARSAL_OUTCOME_ERROR,
    hw.REHEARSAL_OUTCOME_HUNG,
    hw.REHEARSAL_OUTCOME_WRONG_RESULT,
)


@dataclass(frozen=True)
class Search:
    """Either `env` is to be rehearsed next, or the search is `over`, and None means it failed."""

    env: Env | None
    over: bool
    # The known results that it went through, in order.
    trials: list[hw.Rehearsal]


class _Untried(Exception):
    def __init__(self, env: Env) -> None:
        self.env = env


def search(
    machine: hw.Machine,
    gpus: Sequence[int],
    planned: Env,
    users_env: Mapping[str, str],
    known: Sequence[hw.Rehearsal],
    *,
    spanning: bool = False,
) -> Search:
    """`spanning` says that the rehearsal has other nodes too, so the network matters."""
    used: list[hw.Rehearsal] = []

    def trial(env: Env) -> hw.Rehearsal:
        for result in reversed(known):
            if list(result.gpus) == list(gpus) and dict(result.env) == env:
                if result not in used:
                    used.append(result)
                return result
        raise _Untried(env)

    try:
        return Search(_find(machine, gpus, planned, users_env, trial, spanning), True, used)
    except _Untried as untried:
        return Search(untried.env, False, used)


def by_uuid(machine: hw.Machine, gpus: Sequence[int]) -> Env:
    uuids = {gpu.index: gpu.uuid for gpu in machine.gpus}
    return {VISIBLE: ",".join(uuids[index] for index in gpus)} if gpus else {}


def passed(result: hw.Rehearsal) -> bool:
    return result.outcome == hw.REHEARSAL_OUTCOME_PASSED


def _find(
    machine: hw.Machine,
    gpus: Sequence[int],
    planned: Env,
    users_env: Mapping[str, str],
    trial: Callable[[Env], hw.Rehearsal],
    spanning: bool,
) -> Env | None:
    if trial(planned).outcome == hw.REHEARSAL_OUTCOME_WRONG_GPU and not spanning:
        planned = planned | by_uuid(machine, gpus)

    links = links_among(machine.links, gpus)
    settings = {**users_env, **planned}
    in_use = sorted({p2p.distance(link) for link in p2p.in_use(machine, links, settings)})
    ours = {name for name in CURES if name not in users_env and name not in planned}
    if p2p.chosen_by_user(users_env):
        ours.discard(p2p.DISABLE)
    if users_env.get(NETWORK):
        ours.discard(INFINIBAND)  # NCCL never falls back from a network that was named

    def attempt(cures: set[str]) -> hw.Rehearsal:
        return trial(_with(planned, cures))

    first = trial(planned)
    unexplained = first.outcome in _MAY_BE_P2P and not recognising.recognise(first.detail)
    # The farthest level in use is the one that failed.
    nearer = [level for level in in_use[:-1] if level <= p2p.narrowest_default(machine)]
    levels = [p2p.settings_for(level) for level in reversed(nearer) if p2p.DISABLE in ours]
    for level in levels if unexplained else ():
        if passed(trial(planned | level)):
            return planned | level

    # NCCL_TOPO_FILE can bring a pair within NCCL's default, so only a variable rules P2P out.
    by_default = p2p.reach_of(settings) is None and any(map(p2p.offers_p2p, links))
    relevant = _could_matter(machine, links, bool(in_use) or by_default)
    relevant |= _could_matter_across_nodes(machine) if spanning and gpus else set()
    cures = _passing_cures(ours, ours & relevant, attempt, suspect_p2p=not levels)
    if cures is None:
        return None
    for name in CURES:
        if name in cures and passed(attempt(cures - {name})):
            cures = cures - {name}
    if p2p.DISABLE in cures:
        for level in levels:  # keep what P2P can be kept
            env = _with(planned, cures - {p2p.DISABLE}) | level
            if passed(trial(env)):
                return env
    return _with(planned, cures)


def _with(planned: Env, cures: set[str]) -> Env:
    env = planned | {name: CURES[name] for name in cures}
    if p2p.DISABLE in env:
        env.pop(p2p.LEVEL, None)
    return env


def _could_matter(machine: hw.Machine, links: list[hw.Link], uses_p2p: bool) -> set[str]:
    if not links:
        return set()
    names = {SHM, CUMEM_HOST}
    if uses_p2p:
        names.add(p2p.DISABLE)
    if any(link.path == hw.PATH_NVL for link in links):
        names.add(NVLS)
    # Unread ports may exist.
    if any(port.active for port in machine.infiniband) or not machine.infiniband_read:
        names |= _network_cures(machine)
    return names


def _could_matter_across_nodes(machine: hw.Machine) -> set[str]:
    on_fabric = any(gpu.fabric_ready for gpu in machine.gpus)
    return _network_cures(machine) | ({MNNVL} if on_fabric else set())


def _network_cures(machine: hw.Machine) -> set[str]:
    return {GPUDIRECT, NETWORK if has_efa(machine) else INFINIBAND}


def _passing_cures(
    allowed: set[str],
    relevant: set[str],
    attempt: Callable[[set[str]], hw.Rehearsal],
    *,
    suspect_p2p: bool,
) -> set[str] | None:
    cures: set[str] = set()
    while not passed(result := attempt(cures)):
        symptoms = recognising.recognise(result.detail)
        never_began = result.outcome in (
            hw.REHEARSAL_OUTCOME_NOT_STARTED,
            hw.REHEARSAL_OUTCOME_WRONG_GPU,
        )
        rows = [KNOWN_FAILURES[code] for code in symptoms]
        if never_began or any(row.incurable for row in rows):
            return None
        named = [name for row in rows for name in row.cures if name in allowed - cures]
        silent = result.outcome != hw.REHEARSAL_OUTCOME_ERROR
        if named:
            cures = cures | {named[0]}
        elif silent and suspect_p2p and p2p.DISABLE in relevant - cures:
            # A hang or wrong bytes with no message is most often P2P.
            cures = cures | {p2p.DISABLE}
        elif relevant - cures:
            cures = cures | relevant
        else:
            # Without SHM, NCCL falls back on the network, which can fail for reasons of its own.
            gentler = cures - {SHM}
            differs = (result.outcome, set(symptoms)) != _symptom(attempt(set()))
            return gentler if differs and passed(attempt(gentler)) else None
    return cures


def _symptom(result: hw.Rehearsal) -> tuple[int, set[str]]:
    return result.outcome, set(recognising.recognise(result.detail))
