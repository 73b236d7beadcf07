"""The meeting: every rank checks in with the leader, which admits all of them or none.

torch's own rendezvous only counts ranks. It hangs when two processes claim one rank or disagree on
the world size, and it cannot say who is missing. Here each follower draws a numbered ticket and
writes who it is. The leader reads the tickets and writes one verdict for everyone: the list of
ranks, or the error.

A store may also hold what earlier blocks and restarted workers left. So the leader opens each
meeting under a fresh token, which prefixes all of its keys: that is the meeting's *room*. A
follower checks in at whichever meeting is current, and again whenever the token changes.

Every value is signed (see `keys`), and one that is not counts as absent. A follower's check-in has
a nonce, which the leader's answer must repeat, so that a recording of an old meeting admits nobody.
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
    dial,
    open_file,
    peek,
    port_taken,
    serve,
)

WARN_AFTER = 10.0
_CURRENT = "distctx/meeting"
_LINGER = 1.0
_RIVAL_ANSWERS = 0.8
# A request that takes this long is a sign of the store's host, and not of a busy machine.
_NO_ANSWER = 5.0
_OTHER_KEY = (
    "has another key than this rank, so it is another user's or another job's. If it is this "
    f"job's, on another machine or in another container, give every rank the same {SECRET}. If "
    "not, choose another MASTER_PORT."
)
#: Counted up by ranks that cannot verify the leader, and then set by a leader that gives up.
_STRANGERS, _REFUSED = "distctx/strangers", "distctx/refused"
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
class Meeting:
    """A meeting that has admitted everyone.

    Attributes:
        key: Signs what is written to its room.
        store: Its room, empty of earlier blocks' keys.
        connection: The store that the room is in.
        listener: The socket for this rank's watchdog, whose port the others already know.
    """

    key: Key
    store: dist.Store
    connection: Connection
    listener: socket.socket
    #: An address of this host that the other ranks can reach.
    ip: str

    @property
    def token(self) -> str:
        """The secret that watchdogs greet each other with."""
        return _token_of(self.key)

    def peer(self, rank: int) -> Peer:
        """Where to reach another rank's watchdog."""
        found = _Room(self.store, self.key).read(f"rank/{rank}")
        if found is None:
            raise LaunchError(f"another program has overwritten the address of rank {rank}.")
        return _locate(Peer(**found), self.connection)


def greeting(token: str, rank: int) -> bytes:
    """What a watchdog needs to hear before it talks to a connection."""
    return f"{token} {rank}\n".encode()


def meet(info: LaunchInfo, endpoint: Endpoint, limit: float, adopted: Connection | None) -> Meeting:
    """Return once every rank has checked in. `adopted` is a store that is already open."""
    # The leader has a connection to the store and one of Gloo's from each rank, and more besides.
    descriptors.make_room(4 * info.world_size)
    shared = adopted or (open_file(endpoint.path, endpoint.host) if endpoint.path else None)
    attendee = _Attendee(info, endpoint, limit, shared)
    try:
        return attendee.lead() if info.rank == 0 else attendee.follow()
    except BaseException:
        if attendee.listener:
            attendee.listener.close()
        raise


@attrs.frozen
class _Room:
    """Signed JSON values in a store."""

    store: dist.Store
    key: Key

    def read(self, name: str) -> Any:
        """The value of `name`, or None if it has none that is signed."""
        signed = peek(self.store, name)
        value = signed and self.key.verified(name, signed)
        return json.loads(value) if value else None

    def write(self, name: str, value: Any) -> None:
        """Sign `value`, and set `name` to it."""
        self.store.set(name, self.key.sign(name, json.dumps(value).encode()))  # type: ignore[arg-type]

    def has(self, name: str) -> bool:
        """Whether `name` is set, by whomever."""
        return bool(self.store.check([name]))

    def add(self, name: str, count: int) -> int:
        """Add to a counter, and return the sum."""
        return int(self.store.add(name, count))


def _store_of_room(connection: Connection, token: str) -> dist.Store:
    return dist.PrefixStore(f"distctx/{token}", connection.store)


def _token_of(key: Key) -> str:
    return key.derive("watchdogs").secret[:16].hex()


def _locate(peer: Peer, connection: Connection) -> Peer:
    """A rank that reached the store over loopback is on the store's host."""
    beside_store = is_loopback(peer.ip) and not is_loopback(connection.ip)
    return attrs.evolve(peer, ip=connection.ip) if beside_store else peer


def _conflict(first: Peer, second: Peer) -> str:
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


class _Attendee:
    """One rank on its way through the meeting.

    Args:
        info: The rank.
        endpoint: Where the store is.
        limit: Seconds to wait for the others.
        shared: A store that is open already, as a file or an adopted group's is.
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

    def lead(self) -> Meeting:
        """Open a meeting, read tickets until every rank has one, and write the verdict."""
        connection = self._host()
        me, token = self._introduce(connection), secrets.token_hex(16)
        room = self._room(connection, token)
        current = {"token": token, "job": self.endpoint.job_id, "host": me.host}
        self._lobby(connection).write(_CURRENT, current)
        peers, read, strangers = {0: me}, 0, self._lobby(connection).add(_STRANGERS, 0)
        try:
            for _ in polls():
                before = read
                while len(peers) < me.world_size and room.has(f"ticket/{read + 1}"):
                    read += 1
                    if (found := room.read(f"ticket/{read}")) is None:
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
                    room.write("missing", missing)
                if self._lobby(connection).read(_CURRENT) != current:
                    raise LaunchError(
                        f"two processes claim rank 0 at {self.endpoint}. Give each process its own "
                        "RANK, and each job its own place to meet."
                    )
                # Each rank may once have counted itself for a meeting before this one.
                if self._lobby(connection).add(_STRANGERS, 0) >= strangers + me.world_size:
                    self._refuse_strangers(connection)
                self._keep_waiting(missing)
        except BaseException as error:
            problem = str(error) if isinstance(error, LaunchError) else f"rank 0 got {error!r}"
            self._turn_away(room, problem)
            raise
        for peer in peers.values():
            room.write(f"rank/{peer.rank}", attrs.asdict(peer))
        seen_as = (p.store_ip for p in peers.values() if not is_loopback(p.store_ip))
        verdict = {"store_ip": next(seen_as, connection.ip)}
        room.write("verdict", verdict)
        return self._admitted(connection, token, me, verdict)

    def follow(self) -> Meeting:
        """Find the current meeting, check in, and wait for the verdict."""
        connection, current, ticket, missing = self.shared, None, None, "rank 0"
        for _ in polls():
            try:
                connection = connection or self._find()
                if connection and (latest := self._current_meeting(connection)):
                    if latest["job"] != self.endpoint.job_id and self._leader_hosts:
                        raise port_taken(self.endpoint)
                    room = self._room(connection, latest["token"])
                    if latest != current:
                        current, me = latest, self._introduce(connection)
                        ticket = self._check_in(room, me)
                    verdict = room.read("verdict") if ticket else None
                    if verdict and "error" in verdict:
                        room.add("turned away", 1)
                        raise LaunchError(verdict["error"])
                    if verdict and room.read(f"rank/{me.rank}") == attrs.asdict(me):
                        return self._admitted(connection, latest["token"], me, verdict)
                    if verdict:
                        ticket = None
                        self._refuse_if_running(connection, latest["token"], me)
                    missing = (ticket and room.read("missing")) or "rank 0"
            except dist.DistError as error:
                if current and ticket:
                    host = current["host"]
                    message = f"rank 0 ({host}) died while the job was starting."
                    raise RankFailure(message, 0, host, "died") from error
                connection, current = self.shared, None  # an earlier program's store has closed
            self._keep_waiting(missing)
        raise AssertionError("polls() never ends")

    def _current_meeting(self, connection: Connection) -> Any:
        """What the leader has announced, if anything. A store that outlives jobs may have more."""
        lobby = self._lobby(connection)
        if not lobby.has(_CURRENT):
            return None
        current = lobby.read(_CURRENT)
        self._has_seen_other_key = current is None
        if current is None:
            lobby.add(_STRANGERS, self.info.world_size if self._leader_hosts else 1)
            if peek(lobby.store, _REFUSED) == peek(lobby.store, _CURRENT) or self._leader_hosts:
                other = f"the store at {self.endpoint} {_OTHER_KEY}"
                raise LaunchError(_NO_SHARED_KEY if self._has_key_from_home else other)
        return current

    def _refuse_strangers(self, connection: Connection) -> None:
        """Give up on nodes that share no home. With a secret, a stranger is another job's rank."""
        self._has_seen_other_key = True
        if self._has_key_from_home:
            store = self._lobby(connection).store
            store.set(_REFUSED, store.get(_CURRENT))  # type: ignore[arg-type]
            raise LaunchError(_NO_SHARED_KEY)

    def _host(self) -> Connection:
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
        """If the port is held by another rank 0 that still waits, let it fail now too."""
        with contextlib.suppress(NotAStore, dist.DistError):
            connection = dial(self.endpoint.host, self.endpoint.ports[0], _RIVAL_ANSWERS)
            if connection is None:
                return
            for waited in polls():  # it may have opened its store, and not yet its meeting
                current = self._lobby(connection).read(_CURRENT)
                if current or waited > _LINGER:
                    break
            if current and current["job"] == self.endpoint.job_id:
                self._check_in(
                    self._room(connection, current["token"]), self._introduce(connection)
                )

    def _find(self) -> Connection | None:
        patience = 1.5 + self.info.world_size / 20  # a store under a thousand dials is slow
        for port in self.endpoint.ports:
            try:
                call = functools.partial(dial, self.endpoint.host, port, patience)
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
            # The job's own store is not passed over for another key, which must be an error.
            announced = Key.unverified(peek(self._lobby(connection).store, _CURRENT) or b"")
            is_ours = f'"job": {json.dumps(self.endpoint.job_id)},'.encode() in announced
            if is_ours or len(self.endpoint.ports) == 1:
                return connection
        return None

    def _introduce(self, connection: Connection) -> Peer:
        ip = route_to(connection.ip)
        if self.listener is None:
            # From a loopback address it cannot be told which one other hosts will dial.
            is_known = self.endpoint.is_local or not is_loopback(ip)
            is_known |= self.shared is not None
            self.listener = listen(ip if is_known else None, 0)
        port = self.listener.getsockname()[1]
        rank, size = self.info.rank, self.info.world_size
        host = socket.gethostname()
        return Peer(rank, size, host, os.getpid(), ip, port, connection.ip, self._nonce)

    def _check_in(self, room: _Room, me: Peer) -> int | None:
        """This rank's ticket, or None if the meeting is an old one."""
        verdict = room.read("verdict")
        if verdict and "error" in verdict and not self._leader_hosts:
            return None
        if room.add(f"seen/{me.host}/{me.pid}/{me.rank}", 1) > 1:
            return None
        ticket = room.add("tickets", 1)
        room.write(f"ticket/{ticket}", attrs.asdict(me))
        return ticket

    def _refuse_if_running(self, connection: Connection, token: str, me: Peer) -> None:
        """We are late for a full meeting. If its job still runs, our place in it is taken."""
        room = self._room(connection, token)
        found = room.read(f"rank/{me.rank}") or room.read("rank/0")
        holder = _locate(Peer(**found), connection)
        with (
            contextlib.suppress(OSError),
            socket.create_connection((holder.ip, holder.port), timeout=1.5) as link,
        ):
            if holder.port != me.port or holder.host != me.host:
                link.sendall(greeting(_token_of(room.key), -1))
                if link.recv(1) == b"{":
                    raise LaunchError(_conflict(holder, me))

    def _turn_away(self, room: _Room, problem: str) -> None:
        with contextlib.suppress(dist.DistError):
            room.write("verdict", {"error": problem})
            for waited in polls():  # the store may end with this process
                expected = max(room.add("tickets", 0), self.info.world_size - 1)
                if waited > _LINGER or room.add("turned away", 0) >= expected:
                    return

    def _admitted(self, connection: Connection, token: str, me: Peer, verdict: Any) -> Meeting:
        assert self.listener
        ip = verdict["store_ip"] if is_loopback(me.ip) else me.ip
        store = _store_of_room(connection, token)
        return Meeting(self._key.derive(token), store, connection, self.listener, ip)

    def _lobby(self, connection: Connection) -> _Room:
        """The store outside all rooms, where the current meeting is announced."""
        return _Room(self._watched(connection.store), self._key)

    def _room(self, connection: Connection, token: str) -> _Room:
        return _Room(self._watched(_store_of_room(connection, token)), self._key.derive(token))

    def _watched(self, store: dist.Store) -> dist.Store:
        in_this_process = self._leader_hosts and self.info.rank == 0
        return store if in_this_process else PollingStore(store, self._await_answer)

    def _await_answer(self, waited: float) -> None:
        self._clock.now()  # it counts only the time that it sees pass
        if waited >= _NO_ANSWER:
            self._keep_waiting("an answer; rank 0 may be frozen or cut off")

    def _keep_waiting(self, missing: str) -> None:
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
