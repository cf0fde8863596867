"""The ranks that share an archive. What they do together ends alike on all: done, or failed."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from trajstore._frameworks.torch.distributed import channels, messages, rendezvous
from trajstore._frameworks.torch.distributed.channels import Heartbeat, TurnChannel
from trajstore.errors import UsageError, UsageTypeError

Handlers = Mapping[str, Callable[[Any], Any]]


def check_option(title: str, sharded: Any) -> None:
    group = getattr(sys.modules.get("torch.distributed"), "ProcessGroup", bool)
    if not isinstance(sharded, (bool, RankGroup, group)):
        raise UsageTypeError(
            f"{title}: `sharded` is True, False or a process group that this rank is in, found "
            f"{sharded!r:.80}."
        )


def is_wanted(title: str, sharded: Any) -> bool:
    """Whether several ranks are to write together. One alone writes an ordinary archive."""
    check_option(title, sharded)
    if sharded is False or isinstance(sharded, RankGroup):
        return sharded is not False
    if package := channels.started_package():
        return bool(package.get_world_size(None if sharded is True else sharded) > 1)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            f"{title}: sharded=True needs torch.distributed.init_process_group to be called first."
        )
    return False


def join(title: str, sharded: Any) -> "RankGroup":
    if isinstance(sharded, RankGroup):
        return sharded
    group = channels.started_package().group.WORLD if sharded is True else sharded
    return RankGroup(Heartbeat(rendezvous.meet_all(title, group)))


class RankGroup:
    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat, self._channel = heartbeat, TurnChannel(heartbeat, "calls")
        self.rank, self.size, self.title = heartbeat.rank, heartbeat.size, heartbeat.peers.title
        self.background = TurnChannel(heartbeat, "frames")
        self._calls, self._handlers = 0, dict[str, Any]()
        self._is_in_a_call = False

    @property
    def is_ours(self) -> bool:
        return self._heartbeat.is_ours

    @property
    def is_broken(self) -> bool:
        return self._channel.broken is not None

    def run(self, call: str, action: Callable[[], Any], handlers: Handlers | None = None) -> Any:
        """Rank 0 does the `action`, while all answer what it asks. All get its result, as JSON."""
        if not self.is_ours:
            raise UsageError(
                f"{self.title}: a forked process may read, but only its parent writes."
            )
        if self._is_in_a_call:  # as from a signal's handler
            raise UsageError(f"{self.title}: cannot {call} in the middle of another call.")
        self._calls, self._handlers = self._calls + 1, dict(handlers or {})
        self._is_in_a_call = True
        try:
            return self._serve(call) if self.rank else self._lead(call, action)
        finally:
            self._handlers, self._is_in_a_call = {}, False

    def let_the_call_end(self) -> None:
        """Hold a background thread back, so that a call's last messages get the processor."""
        deadline = time.monotonic() + 0.03  # the call may be waiting for the background
        while self._is_in_a_call and time.monotonic() < deadline:
            time.sleep(0.002)

    def _lead(self, call: str, action: Callable[[], Any]) -> Any:
        with contextlib.suppress(RuntimeError):  # the channel reports it
            self._heartbeat.store.add("entered", 1)
        calls = self._channel.gather(call, may_be_absent=True)
        try:
            if odd := next((rank for rank, one in enumerate(calls) if one != call), None):
                raise UsageError(
                    f"{self.title}: rank 0 is to {call}, but rank {odd} is to {calls[odd]}. With a "
                    "sharded archive, every rank must make the same calls."
                )
            result = action()
        except BaseException as error:
            if not self.is_broken:
                self._channel.scatter([messages.of_error(error, 0)] * self.size)
            raise
        self._channel.scatter([{"value": result}] * self.size)
        return result

    def ask(
        self, question: str, common: Any = None, each: Sequence[Any] | None = None
    ) -> list[Any]:
        """Put a question to every rank, this one too. Only rank 0's action may call this."""
        same = {"question": question, "value": common}
        asked = [same | {"value": one} for one in each] if each else [same] * self.size
        self._channel.scatter(asked)
        try:
            own = self._handlers[question](asked[0]["value"])
        except BaseException:
            self._channel.gather(None)
            raise
        return messages.values_of(self.title, self._channel.gather({"value": own}))

    def _serve(self, call: str) -> Any:
        failure: Exception | None = None
        store = self._heartbeat.store
        message = self._channel.exchange(call, lambda: store.add("entered", 0) < self._calls)
        while "question" in message:
            try:
                reply = {"value": self._handlers[message["question"]](message["value"])}
            except Exception as error:
                failure, reply = error, messages.of_error(error, self.rank)
            except BaseException as error:
                self._channel.abort(error)
                raise
            message = self._channel.exchange(reply)
        if failure and message.get("rank") == self.rank:
            raise failure
        return messages.values_of(self.title, [message])[0]

    def gather(self, call: str, value: Any) -> list[Any]:
        """Return each rank's value on rank 0, and an empty list on the others."""
        found: list[Any] = []
        self.run(call, lambda: found.extend(self.ask("value")), {"value": lambda _: value})
        return found

    @contextlib.contextmanager
    def together(self, call: str) -> Iterator[Callable[[], None]]:
        """Let each rank work alone. The yielded check, and the block's end, raise if any failed."""
        has_failed = False

        def agree(error: Exception | None = None) -> None:
            def check(_: None) -> None:
                if error:
                    raise error

            nonlocal has_failed
            has_failed = True
            self.run(call, lambda: self.ask("check") and None, {"check": check})
            has_failed = False

        try:
            yield agree
        except Exception as error:
            if not has_failed:
                with contextlib.suppress(Exception):  # its own error says most
                    agree(error)
            raise
        agree()

    def leave(self, error: BaseException | None) -> None:
        """No more calls are made together. Frames that are under way go on."""
        self._channel.abort(error or UsageError("it has closed the archive."))

    def end(self, error: BaseException | None = None) -> None:
        if self.is_ours:
            self.leave(error)
            self.background.abort(error or UsageError("it has closed the archive."))
            self._heartbeat.end(2.0)
