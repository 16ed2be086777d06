"""The checks for ways round the proxy, judged from interfaces, routes and sockets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address

from egressguard.guest.relay.text import joined
from egressguard.guest.verify import network, system
from egressguard.guest.verify.canary import BLOCKED, DNS_PORT, REACHED, Canary, try_canary
from egressguard.guest.verify.capture import check_capture
from egressguard.guest.verify.findings import FAIL, PASS, WARN, Finding, listed
from egressguard.guest.verify.network import Interface, Listener, Route
from egressguard.guest.verify.sockets import RESOLVER, UnixSocket
from egressguard.guest.verify.system import Isolation
from egressguard.guest.verify.vsock import way_to_vsock

_NO_NETWORK = "Give the sandbox no network, and reach the guard through its socket."


def check_ways_round(
    isolation: Isolation, sockets: list[UnixSocket], proxy_port: int | None, named: Sequence[tuple[str, int]]
) -> Iterator[Finding]:
    interfaces = network.outward_interfaces()
    routes = network.outward_routes() if interfaces else []
    listeners = list(network.listeners())
    capture = check_capture(listeners, proxy_port)
    # With a second interface, a packet may take that, whatever is captured.
    captured = bool(capture and capture.finding.status == PASS and not routes)
    if capture:
        listeners = [each for each in listeners if each not in capture.listeners]
    canaries = [result for host, port in named for result in try_canary(host, port, captured)]
    # A blocked canary shows a filter only if a route leads to it. Otherwise it is out of reach anyway.
    proofs = [each for each in canaries if each.outcome == BLOCKED and _is_routed(each.address, routes)]
    if any(each.outcome == REACHED for each in canaries):
        proofs = []

    yield _routes(4, routes, proofs)
    yield _routes(6, routes, proofs)
    yield from _unrouted(interfaces, routes)
    if capture:
        yield capture.finding
    yield _dns(routes, listeners, sockets, proofs)
    yield from map(_canary, canaries)
    yield from _foreign_listeners(listeners, proxy_port)
    if isolation.shares_kernel and (call := way_to_vsock()):
        evidence = (
            f"{call} opens vsock, which no network namespace confines and which leads to the hypervisor"
        )
        fix = "Refuse AF_VSOCK, and 32-bit system calls, with a seccomp filter."
        yield Finding("vsock", WARN, evidence, fix)


def _is_routed(address: IPv4Address | IPv6Address | None, routes: list[Route]) -> bool:
    """A default route covers loopback addresses too, but their packets never take it."""
    return bool(address and not address.is_loopback and any(address in route.network for route in routes))


def _routes(version: int, routes: list[Route], proofs: list[Canary]) -> Finding:
    name = f"IPv{version} routes"
    routes = [route for route in routes if route.network.version == version]
    if not routes:
        return Finding(name, PASS, "none leaves loopback")
    # Filters often cover one family alone. But every link has IPv6's link-local route, wanted or not.
    if not all(route.network.version == 6 and route.network.is_link_local for route in routes):
        proofs = [each for each in proofs if _is_routed(each.address, routes)]
    evidence = f"a route out: {listed(routes, 4)}"
    if proofs:
        evidence += f". Something outside blocks {listed(each.label for each in proofs)}"
        return Finding(
            name, WARN, evidence, "One blocked address does not prove the rest. Review the filter."
        )
    fix = f"{_NO_NETWORK} If a filter outside blocks this route, show it with a --canary that lies on it."
    return Finding(name, FAIL, evidence, fix)


def _unrouted(interfaces: list[Interface], routes: list[Route]) -> Iterator[Finding]:
    unrouted = [each for each in interfaces if all(route.device != each.name for route in routes)]
    if not unrouted:
        return
    held = system.capabilities()
    evidence = f"no route uses {listed(each.name for each in unrouted)}"
    if "NET_ADMIN" in held or ("NET_RAW" in held and any(each.up for each in unrouted)):
        yield Finding("interfaces", FAIL, f"{evidence}, but this user can send there anyway", _NO_NETWORK)
    else:
        yield Finding("interfaces", WARN, f"{evidence}, but root could add one", _NO_NETWORK)


def _dns(
    routes: list[Route], listeners: list[Listener], sockets: list[UnixSocket], proofs: list[Canary]
) -> Finding:
    servers = list(network.name_servers())
    # Docker's resolver has an address of its own and any port, to which the firewall turns port 53.
    turned = [each for each in servers if each.is_loopback and str(each) not in ("127.0.0.1", "::1")]
    near: list[object] = [each for each in listeners if each.port == DNS_PORT or each.address in turned]
    near += [each for each in sockets if each.power == RESOLVER]
    routed = [each for each in servers if _is_routed(each, routes)]
    # Many filters block everything but DNS, so only a canary at the resolver itself shows that DNS is
    # blocked.
    blocked = [each.address for each in proofs if each.port == DNS_PORT]
    open_servers = [each for each in routed if each not in blocked]
    if near or open_servers:
        evidence = (
            f"a resolver is within reach, and a query can carry data out: {listed(near + open_servers)}"
        )
        fix = "Take it away: the proxy looks names up for the sandbox."
        if open_servers:
            fix += f" If a filter blocks it, show that with --canary {joined(str(open_servers[0]), DNS_PORT)}"
        return Finding("DNS", FAIL, evidence, fix)
    if routed:
        evidence = f"a route leads to the resolver {listed(routed)}, but something outside blocks it"
        return Finding("DNS", WARN, evidence, "See that the filter blocks every other resolver too.")
    return Finding("DNS", PASS, "no resolver that asks others listens here, and no route leads to one")


def _canary(canary: Canary) -> Finding:
    if canary.outcome == REACHED:
        evidence = f"reached {canary.label} {canary.detail}, without the proxy"
        return Finding("canary", FAIL, evidence, "Remove the route, or fix the filter.")
    if canary.outcome == BLOCKED:
        return Finding("canary", PASS, f"{canary.label} is out of reach ({canary.detail})")
    fix = "Give the address of a server that is listening. A filter must drop, not reset, to be seen."
    return Finding("canary", WARN, f"{canary.label} proves nothing ({canary.detail})", fix)


def _foreign_listeners(listeners: list[Listener], proxy_port: int | None) -> Iterator[Finding]:
    """Warns of ports that other users serve.

    A sidecar or the host may share this network namespace, and pass on whatever it is sent.
    """
    others = [each for each in listeners if (each.protocol, each.port) != ("tcp", proxy_port)]
    own = network.visible_socket_inodes() if others else set()
    if foreign := [each for each in others if each.inode not in own]:
        evidence = f"served by another user, or from outside the sandbox: {listed(foreign)}"
        yield Finding("local ports", WARN, evidence, "See that none of them passes traffic on.")
