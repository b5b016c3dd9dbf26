"""Steps that every rank takes, and that succeed or fail on all of them alike."""

from __future__ import annotations

import itertools
import json
import os
import time
from typing import Any, Callable, Iterable, Sequence, TypeVar

from .. import _errors
from .._errors import CheckpointError, RankError, message_of
from .._text import printable
from .mailboxes import Mailbox

T = TypeVar("T")
# Given each rank's report on rank 0, it returns the answer for each. Both must fit JSON.
Decide = Callable[[Sequence[Any]], Sequence[Any]]

DEFAULT_TIMEOUT = 600.0
_RANKS_NAMED = 8
# How much longer than rank 0 the others wait, so that they hear from it who is missing.
_GRACE_SECONDS = 5.0


class Group:
    """This base is a process by itself."""

    rank = 0
    size = 1
    timeout = DEFAULT_TIMEOUT

    def consult(self, what: str, report: Callable[[], Any], decide: Decide) -> Any:
        """This rank's answer. If `report` or `decide` raises on any rank, this raises on all."""
        return decide([report()])[0]

    def together(self, what: str, action: Callable[[], T]) -> T:
        """What `action` gives here, once it has succeeded everywhere."""
        results: list[T] = []
        self.consult(what, lambda: results.append(action()), lambda reports: reports)
        return results[0]

    def from_first(self, what: str, action: Callable[[], Any]) -> Any:
        """What `action` gives on rank 0, which alone runs it."""
        report = action if self.rank == 0 else lambda: None
        return self.consult(what, report, lambda reports: [reports[0]] * self.size)


ALONE = Group()


def _described(rank: int, error: BaseException) -> dict[str, Any]:
    if isinstance(error, CheckpointError):
        kind, message = type(error).__name__, message_of(error)
    else:
        kind, message = RankError.__name__, f"{type(error).__name__}: {error}"
    return {"rank": rank, "kind": kind, "message": message, "errno": getattr(error, "errno", None)}


def _rebuilt(failure: dict[str, Any]) -> CheckpointError:
    kind = getattr(_errors, failure["kind"], RankError)
    message = f"on rank {failure['rank']}: {failure['message']}"
    return kind(failure["errno"], message) if issubclass(kind, OSError) else kind(message)


def _ranks_text(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:_RANKS_NAMED]) + more


def _still_waiting(ranks: Iterable[int], is_done: Callable[[int], bool], limit: float) -> list[int]:
    start = time.monotonic()
    while True:
        ranks = list(itertools.filterfalse(is_done, ranks))
        waited = time.monotonic() - start
        if not ranks or waited > limit:
            return ranks
        time.sleep(min(max(waited / 20, 0.0005), 0.1))


class Ranks(Group):
    """Each rank reports to rank 0, which answers. `turns` is shared by all users of the mailbox."""

    def __init__(self, mailbox: Mailbox, turns: itertools.count[int], timeout: float) -> None:
        self._mailbox, self._turns = mailbox, turns
        self.rank, self.size, self.timeout = mailbox.rank, mailbox.size, timeout

    def consult(self, what: str, report: Callable[[], Any], decide: Decide) -> Any:
        # The nonce tells an answer from one that a killed run left behind.
        request: dict[str, Any] = {"what": what, "nonce": os.urandom(8).hex()}
        own_errors: list[Exception] = []
        try:
            request["report"] = report()
        except Exception as error:
            own_errors.append(error)
            request["failure"] = _described(self.rank, error)
        turn = next(self._turns)
        try:
            answer = (
                self._ask(turn, request)
                if self.rank
                else self._answer(turn, request, decide, own_errors)
            )
        except RankError:
            raise
        except RuntimeError as error:
            raise RankError(
                f"cannot {what}: the connection to the group has broken, as when rank 0 has died "
                f"({printable(str(error))})"
            ) from error
        if "failure" not in answer:
            return answer["value"]
        if answer["failure"]["rank"] == self.rank and own_errors:
            raise own_errors.pop()
        raise _rebuilt(answer["failure"]) from (own_errors.pop() if own_errors else None)

    def _ask(self, turn: int, request: dict[str, Any]) -> Any:
        self._mailbox.post(0, turn, json.dumps(request).encode())
        answers: dict[int, Any] = {}
        if self._collect([0], turn, answers, self.timeout + min(self.timeout, _GRACE_SECONDS)):
            raise RankError(
                f"cannot {request['what']}: rank 0 did not answer within {self.timeout:g} s. "
                "Every rank must make the call. If none has died, raise timeout"
            )
        if "failure" not in answers[0] and answers[0]["nonce"] != request["nonce"]:
            raise RankError(f"cannot {request['what']}: rank 0 answered an earlier run. Try again")
        return answers[0]

    def _collect(
        self, senders: Iterable[int], turn: int, messages: dict[int, Any], limit: float
    ) -> list[int]:
        def has_sent(sender: int) -> bool:
            message = self._mailbox.take(sender, turn)
            if message is not None:
                messages[sender] = json.loads(message)
            return message is not None

        return _still_waiting(senders, has_sent, limit)

    def _answer(
        self, turn: int, own: dict[str, Any], decide: Decide, own_errors: list[Exception]
    ) -> Any:
        arrived = {0: own}
        missing = self._collect(range(1, self.size), turn, arrived, self.timeout)
        requests = [arrived[rank] for rank in sorted(arrived)]
        failure = next((each["failure"] for each in requests if "failure" in each), None)
        try:
            if missing:
                raise RankError(
                    f"cannot {own['what']}: {_ranks_text(missing)} did not take part within "
                    f"{self.timeout:g} s. Every rank must make the call. If none has died, raise "
                    "timeout"
                )
            if failure is None:
                _check_same_call(requests)
                values = decide([each["report"] for each in requests])
                answers = [{"value": v, "nonce": r["nonce"]} for v, r in zip(values, requests)]
        except Exception as error:
            own_errors.append(error)
            failure = _described(0, error)
        if failure is not None:
            answers = [{"failure": failure}] * self.size
        for rank in range(1, self.size):
            self._mailbox.post(rank, turn, json.dumps(answers[rank]).encode())
        # This process may host the mailbox, and exit next.
        waiting = (rank for rank in arrived if rank)
        _still_waiting(waiting, lambda to: self._mailbox.is_delivered(to, turn), _GRACE_SECONDS)
        return answers[0]


def _check_same_call(requests: Sequence[dict[str, Any]]) -> None:
    for rank, request in enumerate(requests):
        if request["what"] != requests[0]["what"]:
            raise RankError(
                f"rank 0 is trying to {requests[0]['what']}, and rank {rank} to {request['what']}. "
                "Every rank must make the same calls, in the same order"
            )
