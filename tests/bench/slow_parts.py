"""`bench` and `doctor` on a fleet with one slow link or node, and with none. Run it under `unshare -Urn`."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

COMMAND = Path(sys.executable).with_name("recore")
RUNS, HOSTS = 20, 3


def run(line, under=()):
    return subprocess.check_output([*under, *line.split()], text=True)


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def slow_ones(results, rules):
    """The fleet is its own baseline."""
    Path("results").write_text(results)
    Path("rules").write_text(rules)
    judge = [COMMAND, "doctor", "results", "--baseline", "results", "--rules", "rules", "--json"]
    return {it["node"] for it in json.loads(subprocess.run(judge, capture_output=True).stdout)["shortfalls"]}


def links(stack):
    """Each host is a network namespace. The traffic from the first to the second can be held to 1 Gb/s."""
    os.environ["RECORE_TOKEN"] = "secret"
    for line in ("link add switch type bridge", "address add 10.0.0.100/24 dev switch", "link set switch up"):
        run(f"ip {line}")
    addresses, inside = [f"10.0.0.{host}:7000" for host in range(1, HOSTS + 1)], []
    for host in range(1, HOSTS + 1):
        listener = stack.enter_context(running("unshare", "-n", COMMAND, "bench", "--listen", "0.0.0.0:7000"))
        listener.stdout.readline()
        inside.append(["nsenter", "-n", "-t", str(listener.pid)])
        run(f"ip link add port{host} up master switch type veth peer name eth netns {listener.pid}")
        run(f"ip address add 10.0.0.{host}/24 dev eth", inside[-1])
        run("ip link set eth up", inside[-1])

    def measure(is_slow):
        if is_slow:
            run("tc qdisc add dev eth root handle 1: htb", inside[0])
            run("tc class add dev eth parent 1: classid 1:1 htb rate 1gbit quantum 60000", inside[0])
            run("tc filter add dev eth parent 1: protocol ip u32 match ip dst 10.0.0.2 flowid 1:1", inside[0])
        results = run(
            f"bench transport/tcp/1MiB --json --seconds 0.25 --links {','.join(addresses)}", [COMMAND]
        )
        if is_slow:
            run("tc qdisc del dev eth root", inside[0])
        return slow_ones(results, "transport/*/*/write 20%")

    return measure, f"{addresses[0]} -> {addresses[1]}"


def nodes(_):
    """Each host is a run on the same CPU. The second can be made to share it with a busy process."""
    on_one = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]

    def node(host, is_slow):
        with ExitStack() as stack:
            if is_slow:
                stack.enter_context(running(*on_one, "sh", "-c", "while :; do :; done"))
            results = json.loads(run("bench compute --json", [*on_one, COMMAND]))
        return json.dumps({**results, "node": f"node{host}"})

    def measure(is_slow):
        return slow_ones("".join(node(host, is_slow and host == 1) for host in range(HOSTS)), "compute 20%")

    return measure, "node1"


if __name__ == "__main__":
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    with ExitStack() as stack:
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
        measure, slow = {"link": links, "node": nodes}[sys.argv[1]](stack)
        found = [(is_slow, measure(is_slow)) for _, is_slow in itertools.product(range(RUNS), (True, False))]
    named, silent = found.count((True, {slow})), found.count((False, set()))
    print(f"Of {RUNS} runs, a slow {sys.argv[1]} was named in {named}, and with none, nothing in {silent}")
    sys.exit(named + silent < 2 * RUNS)
