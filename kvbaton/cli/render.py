"""What the operator would make of a resource, with no cluster."""

import shlex

import yaml

from kvbaton.cli.engine import arguments
from kvbaton.operator.engine_objects import engine_port
from kvbaton.operator.engine_pod import as_in_pod
from kvbaton.operator.names import Owner
from kvbaton.operator.plan import Observed, plan
from kvbaton.operator.revision import Revision, target
from kvbaton.operator.settings import Settings
from kvbaton.operator.shared_objects import secret
from kvbaton.spec.deployment import ModelDeployment
from kvbaton.spec.launch import Machine, Place, launch

_LEGEND = """\
The engines' commands, as each pod's kvbaton runs them. 192.0.2.N stands for the address of an engine's Nth
pod, and eth0 for its interface. On a CPU, dtype and threads also depend on the node: these are for one core
per rank, with bf16. The checkpoint is not read here: on Ascend, an MLA model's C8 adds --kv-cache-dtype int8,
and with kvScales decode's --model is a folder of links to the weights and the scales."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def render(resource: ModelDeployment, settings: Settings) -> str:
    """YAML documents, after the commands as comments."""
    owner = Owner(resource.metadata["name"], resource.metadata.get("namespace") or "default")
    stated = {
        "metadata": {"name": owner.name, "namespace": owner.namespace},
        "spec": resource.spec.model_dump(mode="json"),
    }
    objects = [
        secret(owner, "chosen at random by the operator"),
        *plan(stated, Observed(), settings, 0).apply,
    ]
    text = [_LEGEND]
    for role in resource.spec.roles:
        text += _commands(owner, target(resource.spec, role, [], settings))
    comments = "".join(f"# {line}".rstrip() + "\n" for line in "\n\n".join(text).splitlines())
    return comments + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=110)


def _commands(owner: Owner, revision: Revision) -> list[str]:
    role = revision.role
    spec = as_in_pod(revision.spec, role)
    workers = spec.workers(role)
    ranks = spec.ranks_per_node(role)
    settings = {each.name: each.value for each in spec.env_of(role) if each.value is not None}
    machine = Machine(cores=ranks, ranks=ranks, native_bf16=True, settings=settings, interface="eth0")
    commands = []
    for node in range(workers.nodes):
        place = Place(node, "192.0.2.1" if workers.nodes > 1 else "")
        port = engine_port(owner, revision, 0)
        started = launch(spec, role, host=f"192.0.2.{node + 1}", port=port, machine=machine, place=place)
        env = [f"{name}={shlex.quote(value)}" for name, value in started.env.items()]
        lines = [*env, *_by_flag(arguments(started, "python"))]
        commands.append(f"{role}, pod {node + 1} of {workers.nodes}:\n  " + " \\\n  ".join(lines))
    return commands


def _by_flag(argv: list[str]) -> list[str]:
    lines: list[str] = []
    for word in map(shlex.quote, argv):
        if word.startswith("--") or not lines:
            lines.append(f"  {word}" if lines else word)
        else:
            lines[-1] += f" {word}"
    return lines
