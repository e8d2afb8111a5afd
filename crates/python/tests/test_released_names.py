"""What has been released keeps working. scripts/check-names says when a line may go."""

import inspect
from functools import reduce
from pathlib import Path

import allfold
import allfold.arrays
import allfold.sim

# A line is a name below `allfold`, with its parameters. Those that have a default end in "=".
RELEASED = (Path(__file__).parent / "released_names.txt").read_text().splitlines()

OPTIONS = """name timeout algorithm wide reproducible strict offload backend interface log aggregator
    aggregator_token collnet_plugin verbs_ports verbs_gid verbs_mtu ucx_library rank size address
    store token job_id attempt newcomer"""


def still_works(line):
    path, is_called, parameters = line.removesuffix(")").partition("(")
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, allfold)
    if inspect.ismodule(owner) and name not in owner.__all__:
        return False
    if not is_called:
        return hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ())

    now = dict(inspect.signature(getattr(owner, name)).parameters)
    now.pop("self", None)
    in_order, _, by_name = (part.replace(",", " ").split() for part in parameters.partition("*"))
    positional = [it.name for it in now.values() if it.kind is it.POSITIONAL_OR_KEYWORD]
    required = {
        it.name for it in now.values() if it.default is it.empty and it.kind is not it.VAR_KEYWORD
    }
    return (
        positional[: len(in_order)] == [it.removesuffix("=") for it in in_order]
        and all(it.removesuffix("=") in now for it in by_name)
        and required <= set(in_order)
    )


def test_every_released_name_takes_the_same_arguments():
    assert [line for line in RELEASED if not still_works(line)] == []


def test_a_changed_name_or_parameter_would_be_noticed():
    changed = ["gone", "Envelope.gone", "threads()", "threads(size)", "sim.now(*, unit=)"]
    assert [line for line in changed if still_works(line)] == []


def test_every_released_option_is_taken():
    with allfold.init(**dict.fromkeys(OPTIONS.split())) as comm:
        assert (comm.rank, comm.size, comm.name) == (0, 1, "world")
        assert isinstance(comm.backend, str)
        assert comm.offload == allfold.OffloadStatus(state="off", reason=None)
