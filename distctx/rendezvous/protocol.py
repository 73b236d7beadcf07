"""The rendezvous protocol: every rank checks in with rank 0, which admits all of them or none.

torch's own rendezvous only counts ranks. It hangs when two processes claim the same rank or
disagree on the world size, and it cannot say which rank is missing. Here each follower, meaning
each rank other than 0, draws a numbered ticket and writes who it is. The leader reads the tickets,
and writes one verdict for all: either the list of ranks or an error.

The store may still hold keys from earlier contexts and from restarted workers. So the leader opens
each rendezvous under a fresh token, which prefixes all of its keys and so gives it its own
namespace. A follower checks in at the current rendezvous, and again whenever the token changes.

Every value is signed (see `keys`), and an unsigned one counts as absent. A follower's check-in has
a nonce that the leader's answer must repeat, so replaying an old rendezvous admits nobody.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import socket
from typing import Any

import attrs
import torch.distributed as dist

from distctx._internal import descriptors
from distctx._internal.clock import Clock, polls
from distctx._internal.ranks import name_ranks
from distctx._internal.terminal import logger
from distctx._internal.threads import call_abandonably
from distctx.errors import LaunchError, RankFailure
from distctx.launch.info import LaunchInfo
from distctx.rendezvous.endpoint import Endpoint, is_loopback, listen, route_to
from distctx.rendezvous.keys import HOME_KEY, SECRET, Key, given_secret, key_for
from distctx.rendezvous.store import (
    Connection,
    NoAnswer,
    NotAStore,
    PollingStore,
    connect_to_store,
    open_file,
    peek,
    port_taken,
    serve,
)

WARN_AFTER = 10.0
#: Renaming store keys would keep ranks of different releases from finding each other.
_CURRENT = "distctx/meeting"
_LINGER = 1.0
_RIVAL_ANSWERS = 0.8
# A request that takes this many seconds points to a frozen or lost host, not just a busy one.
_NO_ANSWER = 5.0
_OTHER_KEY = (
    "has another key than this rank, so it is another user's or another job's. If it is this "
    f"job's, on another machine or in another container, give every rank the same {SECRET}. If "
    "not, choose another MASTER_PORT."
)
#: Ranks that cannot verify the leader add to the first of these store keys. A leader that gives up
#: because of them sets the second.
_UNVERIFIED, _REFUSED = "distctx/strangers", "distctx/refused"
_NO_SHARED_KEY = (
    f"the job's nodes do not have the same key. Without {SECRET}, each reads it from {HOME_KEY}, "
    f"so they must share a home directory. Set {SECRET} to the same random text on every node, "
    "such as the output of `openssl rand -hex 16`."
)


@attrs.frozen
class Peer:
    """What a process writes about itself when it checks in."""

    rank: int
    world_size: int
    host: str
    pid: int
    #: Where its watchdog listens.
    ip: str
    port: int
    #: The address at which it reached the store.
    store_ip: str
    nonce: str

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"


@attrs.frozen
class Rendezvous:
    """A completed rendezvous.

    Attributes:
        key: Signs the values that are written to `store`.
        store: The namespace of this rendezvous, which has no keys from earlier ones.
        connection: The underlying store, and where it was reached.
        listener: The socket for this rank's watchdog, whose port the other ranks already know.
    """

    key: Key
    store: dist.Store
    connection: Connection
    listener: socket.socket
    #: An address of this host that the other ranks can reach.
    ip: str

    @property
    def token(self) -> str:
        """The secret with which the watchdogs authenticate their connections."""
        return _token_of(self.key)

    def peer(self, rank: int) -> Peer:
        """Return another rank's check-in, which says where to reach its watchdog."""
        found = _Namespace(self.store, self.key).read(f"rank/{rank}")
        if found is None:
            raise LaunchError(f"another program has overwritten the address of rank {rank}.")
        return _locate(Peer(**found), self.connection)


def greeting(token: str, rank: int) -> bytes:
    """Return the line with which a new connection must start, before a watchdog accepts it."""
    return f"{token} {rank}\n".encode()


def join_rendezvous(
    info: LaunchInfo, endpoint: Endpoint, limit: float, adopted: Connection | None
) -> Rendezvous:
    """Check in, and wait until every rank has.

    Args:
        info: This rank.
        endpoint: Where the store is.
        limit: How many seconds to wait for the other ranks.
        adopted: The store of an existing process group, if there is one.
    """
    # The leader has a connection to the store and one of Gloo's from each rank, and more besides.
    descriptors.make_room(4 * info.world_size)
    shared = adopted or (open_file(endpoint.path, endpoint.host) if endpoint.path else None)
    participant = _Participant(info, endpoint, limit, shared)
    try:
        return participant.lead() if info.rank == 0 else participant.follow()
    except BaseException:
        if participant.listener:
            participant.listener.close()
        raise


@attrs.frozen
class _Namespace:
    """Signed JSON values under one prefix of a store."""

    store: dist.Store
    key: Key

    def read(self, name: str) -> Any:
        """Return the value of `name`, or None if it is not set or not validly signed."""
        signed = peek(self.store, name)
        value = signed and self.key.verified(name, signed)
        return json.loads(value) if value else None

    def write(self, name: str, value: Any) -> None:
        """Sign `value`, and set `name` to it."""
        self.store.set(name, self.key.sign(name, json.dumps(value).encode()))  # type: ignore[arg-type]

    def has(self, name: str) -> bool:
        """Return whether `name` is set, with a valid signature or not."""
        return bool(self.store.check([name]))

    def add(self, name: str, count: int) -> int:
        """Add to a counter, and return the sum."""
        return int(self.store.add(name, count))


def _prefixed_store(connection: Connection, token: str) -> dist.Store:
    return dist.PrefixStore(f"distctx/{token}", connection.store)


def _token_of(key: Key) -> str:
    return key.derive("watchdogs").secret[:16].hex()


def _locate(peer: Peer, connection: Connection) -> Peer:
    """Replace a peer's loopback address with that of the store, whose host the peer is on."""
    beside_store = is_loopback(peer.ip) and not is_loopback(connection.ip)
    return attrs.evolve(peer, ip=connection.ip) if beside_store else peer


def _conflict(first: Peer, second: Peer) -> str:
    """Return the error message for two check-ins that cannot belong to one job."""
    if first.world_size != second.world_size:
        return (
            f"ranks disagree on the world size: rank {first.rank} ({first}) has "
            f"{first.world_size}, rank {second.rank} ({second}) has {second.world_size}. Give "
            "every process the same WORLD_SIZE, and each job its own MASTER_PORT."
        )
    return (
        f"two processes claim rank {first.rank}: {first} and {second}. Give each process its own "
        "RANK, and each job its own MASTER_PORT."
    )


class _Participant:
    """One rank's side of the rendezvous protocol.

    Args:
        info: This rank.
        endpoint: Where the store is.
        limit: How many seconds to wait for the other ranks.
        shared: A store that is already open: a file, or the store of an adopted process group.
    """

    def __init__(
        self, info: LaunchInfo, endpoint: Endpoint, limit: float, shared: Connection | None
    ) -> None:
        self.info, self.endpoint, self.limit, self.shared = info, endpoint, limit, shared
        self.listener: socket.socket | None = None
        self._leader_hosts = shared is None and not endpoint.hosted
        self._key, self._nonce = key_for(os.environ, endpoint.is_local), secrets.token_hex(8)
        self._has_key_from_home = not (endpoint.is_local or given_secret(os.environ))
        self._warned = self._has_seen_other_key = False
        self._clock = Clock()

    def lead(self) -> Rendezvous:
        """Open a rendezvous, read tickets until every rank has one, and write the verdict."""
        connection = self._host()
        me, token = self._describe_self(connection), secrets.token_hex(16)
        namespace = self._namespace(connection, token)
        current = {"token": token, "job": self.endpoint.job_id, "host": me.host}
        root = self._root(connection)
        root.write(_CURRENT, current)
        peers, read, unverified = {0: me}, 0, root.add(_UNVERIFIED, 0)
        try:
            for _ in polls():
                before = read
                while len(peers) < me.world_size and namespace.has(f"ticket/{read + 1}"):
                    read += 1
                    if (found := namespace.read(f"ticket/{read}")) is None:
                        self._has_seen_other_key = True
                        continue
                    peer = Peer(**found)
                    if peer.world_size != me.world_size or peer.rank in peers:
                        rival = me if peer.world_size != me.world_size else peers[peer.rank]
                        raise LaunchError(_conflict(rival, peer))
                    peers[peer.rank] = peer
                if len(peers) == me.world_size:
                    break
                missing = name_ranks(set(range(me.world_size)) - peers.keys())
                if read != before:
                    namespace.write("missing", missing)
                if root.read(_CURRENT) != current:
                    raise LaunchError(
                        f"two processes claim rank 0 at {self.endpoint}. Give each process its own "
                        "RANK, and each job its own rendezvous address."
                    )
                # Each rank may have added 1 while an earlier job's rendezvous was still current.
                if root.add(_UNVERIFIED, 0) >= unverified + me.world_size:
                    self._refuse_unverified(connection)
                self._keep_waiting(missing)
        except BaseException as error:
            problem = str(error) if isinstance(error, LaunchError) else f"rank 0 got {error!r}"
            self._reject_all(namespace, problem)
            raise
        for peer in peers.values():
            namespace.write(f"rank/{peer.rank}", attrs.asdict(peer))
        seen_as = (p.store_ip for p in peers.values() if not is_loopback(p.store_ip))
        verdict = {"store_ip": next(seen_as, connection.ip)}
        namespace.write("verdict", verdict)
        return self._admitted(connection, token, me, verdict)

    def follow(self) -> Rendezvous:
        """Find the current rendezvous, check in, and wait for the verdict."""
        connection, current, ticket, missing = self.shared, None, None, "rank 0"
        for _ in polls():
            try:
                connection = connection or self._find()
                if connection and (latest := self._current_rendezvous(connection)):
                    if latest["job"] != self.endpoint.job_id and self._leader_hosts:
                        raise port_taken(self.endpoint)
                    namespace = self._namespace(connection, latest["token"])
                    if latest != current:
                        current, me = latest, self._describe_self(connection)
                        ticket = self._check_in(namespace, me)
                    verdict = namespace.read("verdict") if ticket else None
                    if verdict and "error" in verdict:
                        namespace.add("turned away", 1)
                        raise LaunchError(verdict["error"])
                    if verdict and namespace.read(f"rank/{me.rank}") == attrs.asdict(me):
                        return self._admitted(connection, latest["token"], me, verdict)
                    if verdict:
                        ticket = None
                        self._refuse_if_running(connection, latest["token"], me)
                    missing = (ticket and namespace.read("missing")) or "rank 0"
            except dist.DistError as error:
                if current and ticket:
                    host = current["host"]
                    message = f"rank 0 ({host}) died while the job was starting."
                    raise RankFailure(message, 0, host, "died") from error
                connection, current = self.shared, None  # an earlier program's store has closed
            self._keep_waiting(missing)
        raise AssertionError("polls() never ends")

    def _current_rendezvous(self, connection: Connection) -> Any:
        """Return the leader's announcement, if any. In a reused store it may be an old job's."""
        root = self._root(connection)
        if not root.has(_CURRENT):
            return None
        current = root.read(_CURRENT)
        self._has_seen_other_key = current is None
        if current is None:
            root.add(_UNVERIFIED, self.info.world_size if self._leader_hosts else 1)
            if peek(root.store, _REFUSED) == peek(root.store, _CURRENT) or self._leader_hosts:
                other = f"the store at {self.endpoint} {_OTHER_KEY}"
                raise LaunchError(_NO_SHARED_KEY if self._has_key_from_home else other)
        return current

    def _refuse_unverified(self, connection: Connection) -> None:
        """Fail if the nodes share no home. With a secret, unverified ranks are another job's."""
        self._has_seen_other_key = True
        if self._has_key_from_home:
            store = self._root(connection).store
            store.set(_REFUSED, store.get(_CURRENT))  # type: ignore[arg-type]
            raise LaunchError(_NO_SHARED_KEY)

    def _host(self) -> Connection:
        """Start the store on rank 0, or connect to the one that already exists."""
        if self._leader_hosts:
            try:
                return serve(self.endpoint)
            except LaunchError:
                self._tell_rival_leader()
                raise
        for _ in polls():
            if connection := self.shared or self._find():
                break
            self._keep_waiting("torchrun's store")
        assert connection
        return connection

    def _tell_rival_leader(self) -> None:
        """If another rank 0 holds the port and is still waiting, check in so that it fails too."""
        with contextlib.suppress(NotAStore, dist.DistError):
            connection = connect_to_store(
                self.endpoint.host, self.endpoint.ports[0], _RIVAL_ANSWERS
            )
            if connection is None:
                return
            for waited in polls():  # its store may be open before it has announced a rendezvous
                current = self._root(connection).read(_CURRENT)
                if current or waited > _LINGER:
                    break
            if current and current["job"] == self.endpoint.job_id:
                self._check_in(
                    self._namespace(connection, current["token"]), self._describe_self(connection)
                )

    def _find(self) -> Connection | None:
        """Try each port once, and return a connection to this job's store if one answers."""
        patience = 1.5 + self.info.world_size / 20  # a store is slow while many ranks connect
        for port in self.endpoint.ports:
            try:
                call = functools.partial(connect_to_store, self.endpoint.host, port, patience)
                connection = call_abandonably(call, self._await_answer)
            except NoAnswer:
                self._keep_waiting(
                    f"an answer: port {port} on {self.endpoint.host} is already open, so rank 0 "
                    "may be frozen, or another program may hold it"
                )
                continue
            except NotAStore:  # torchrun's store is known to be ours, however slow it is
                if len(self.endpoint.ports) == 1 and not self.endpoint.hosted:
                    raise port_taken(self.endpoint) from None
                continue
            if connection is None:
                continue
            # Recognise the job's store even if its key differs, so that this becomes an error.
            announced = Key.unverified(peek(self._root(connection).store, _CURRENT) or b"")
            is_ours = f'"job": {json.dumps(self.endpoint.job_id)},'.encode() in announced
            if is_ours or len(self.endpoint.ports) == 1:
                return connection
        return None

    def _describe_self(self, connection: Connection) -> Peer:
        """Return this rank's check-in. The first call opens the socket for its watchdog."""
        ip = route_to(connection.ip)
        if self.listener is None:
            # A loopback address does not tell us which address other hosts will connect to.
            is_known = self.endpoint.is_local or not is_loopback(ip)
            is_known |= self.shared is not None
            self.listener = listen(ip if is_known else None, 0)
        port = self.listener.getsockname()[1]
        rank, size = self.info.rank, self.info.world_size
        host = socket.gethostname()
        return Peer(rank, size, host, os.getpid(), ip, port, connection.ip, self._nonce)

    def _check_in(self, namespace: _Namespace, me: Peer) -> int | None:
        """Check in, and return this rank's ticket, or None if the rendezvous is an old one."""
        verdict = namespace.read("verdict")
        if verdict and "error" in verdict and not self._leader_hosts:
            return None
        if namespace.add(f"seen/{me.host}/{me.pid}/{me.rank}", 1) > 1:
            return None
        ticket = namespace.add("tickets", 1)
        namespace.write(f"ticket/{ticket}", attrs.asdict(me))
        return ticket

    def _refuse_if_running(self, connection: Connection, token: str, me: Peer) -> None:
        """The rendezvous ended without us. If its job still runs, raise, as our rank is taken."""
        namespace = self._namespace(connection, token)
        found = namespace.read(f"rank/{me.rank}") or namespace.read("rank/0")
        holder = _locate(Peer(**found), connection)
        with (
            contextlib.suppress(OSError),
            socket.create_connection((holder.ip, holder.port), timeout=1.5) as link,
        ):
            if holder.port != me.port or holder.host != me.host:
                link.sendall(greeting(_token_of(namespace.key), -1))
                if link.recv(1) == b"{":
                    raise LaunchError(_conflict(holder, me))

    def _reject_all(self, namespace: _Namespace, problem: str) -> None:
        """Write `problem` as the verdict, and give the other ranks a moment to read it."""
        with contextlib.suppress(dist.DistError):
            namespace.write("verdict", {"error": problem})
            for waited in polls():  # the store may end with this process
                expected = max(namespace.add("tickets", 0), self.info.world_size - 1)
                if waited > _LINGER or namespace.add("turned away", 0) >= expected:
                    return

    def _admitted(self, connection: Connection, token: str, me: Peer, verdict: Any) -> Rendezvous:
        assert self.listener
        ip = verdict["store_ip"] if is_loopback(me.ip) else me.ip
        store = _prefixed_store(connection, token)
        return Rendezvous(self._key.derive(token), store, connection, self.listener, ip)

    def _root(self, connection: Connection) -> _Namespace:
        """Return the root of the store, where the leader announces the current rendezvous."""
        return _Namespace(self._cancellable(connection.store), self._key)

    def _namespace(self, connection: Connection, token: str) -> _Namespace:
        return _Namespace(
            self._cancellable(_prefixed_store(connection, token)), self._key.derive(token)
        )

    def _cancellable(self, store: dist.Store) -> dist.Store:
        """Wrap a store that another process hosts, so that a request to it can time out."""
        in_this_process = self._leader_hosts and self.info.rank == 0
        return store if in_this_process else PollingStore(store, self._await_answer)

    def _await_answer(self, waited: float) -> None:
        self._clock.now()  # the clock advances only if it is read regularly
        if waited >= _NO_ANSWER:
            self._keep_waiting("an answer; rank 0 may be frozen or cut off")

    def _keep_waiting(self, missing: str) -> None:
        """Warn once if the wait for `missing` is getting long, and raise at the time limit."""
        waited = self._clock.now()
        if waited < WARN_AFTER and waited < self.limit:
            return
        where = (
            "the process group's store" if self.shared and not self.endpoint.path else self.endpoint
        )
        problem = (
            f"rank {self.info.rank} of {self.info.world_size} has waited {waited:.0f} s at "
            f"{where} for {missing}. Check that every rank was started and can reach it. To run "
            "one process, as in an interactive srun shell, set DISTCTX_LAUNCHER=single."
        )
        if self._leader_hosts and self.endpoint.is_local and not self.info.local_world_size:
            problem += (
                " Ranks on other hosts cannot reach a loopback address; for those, set MASTER_ADDR "
                "to the name of rank 0's host on every rank."
            )
        if self._has_seen_other_key:
            problem += f" Something there {_OTHER_KEY}"
        if waited >= self.limit:
            raise LaunchError(f"{problem} To wait longer, raise Timeouts(startup=...).")
        if not self._warned:
            self._warned = True
            logger.warning(problem)
