"""Which model is asked when, and whose reply counts.

A backup is asked at once if the model before it fails, and beside it if that is silent for longer than usual. When the
reserve begins, one more request asks for the final answer. No open request is cut for another, as it may be
about to answer.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from agentguard._agents.model_steps import ModelSteps
from agentguard._agents.models import task_name
from agentguard._agents.requests import Contender, Sent, Situation
from agentguard._agents.turns import only_reserve_left
from agentguard._budgets.scope import current_scope, join_path
from agentguard._runtime.loop import Flag, running_loop
from agentguard._steps.errors import gave_no_answer, out_of_money

LONGEST_SILENCE = 60.0
"""How long a backup waits for a model of which nothing is known."""
_STOP_GRACE = 0.5


@dataclass(slots=True, eq=False)
class _Lane:
    contender: Contender
    done: Flag
    cancel: Callable[[], object] = lambda: None
    outcome: Sent | BaseException | None = None
    race_at: float | None = None
    """When the next model joins in, if this one is still silent."""


class Race:
    def __init__(self, situation: Situation, steps: ModelSteps, backups: Sequence[object]) -> None:
        conversation = situation.conversation
        self._situation = situation
        self._steps = steps
        self._loop = running_loop()
        self._waiting = deque([conversation.model, *(() if conversation.held_by_server else backups)])
        self._order = {id(model): position for position, model in enumerate(self._waiting)}
        has_timers = len(self._waiting) > 1 or bool(situation.reserve)
        self._races = has_timers and conversation.may_race and not conversation.has_hosted_tools
        self._lanes: list[_Lane] = []
        self._dropped: list[_Lane] = []
        self._chosen: list[Contender] = []
        self._changed = self._loop.flag()
        self._asked_for_answer = False
        self._second_best: Sent | BaseException | None = None

    async def run(self) -> Sent:
        winner = None
        try:
            while winner is None:
                if not self._lanes:
                    await self._start(self._waiting.popleft())
                self._changed = changed = self._loop.flag()
                if ended := next((lane for lane in self._lanes if lane.done.is_set()), None):
                    self._lanes.remove(ended)
                    winner = await self._judge(ended)
                elif (wait := await self._race_if_due()) > 0:
                    await self._loop.wait(changed, wait)
            return winner
        finally:
            if self._lanes or self._dropped:
                await self._stop(winner)

    async def _start(self, model: object, *, final: bool = False) -> None:
        contender = Contender(self._situation, model, self._steps, self._choose)
        contender.final, contender.has_backup = final, bool(self._waiting)
        contender.rival = self._lanes[0].contender if self._lanes else None
        lane = _Lane(contender, self._loop.flag())
        self._lanes.append(lane)
        if not self._races:
            try:
                lane.outcome = await contender.run()
            except Exception as error:
                lane.outcome = error
            finally:
                lane.done.set()
            return
        if self._waiting:
            contender.on_sent = self._wake
        scope = self._loop.scope()
        lane.cancel = scope.cancel

        async def run() -> None:
            with scope:
                try:
                    lane.outcome = await contender.run()
                except BaseException as error:
                    lane.outcome = error
            lane.done.set()
            self._wake()

        self._loop.spawn(run)

    def _wake(self) -> None:
        self._changed.set()

    def _choose(self, contender: Contender) -> bool:
        """The first to show something is the one whose reply counts. It may be called from any thread."""
        if not self._chosen:
            self._chosen.append(contender)
            if self._races:
                self._loop.call_soon(self._wake)
        return self._chosen[0] is contender

    async def _judge(self, lane: _Lane) -> Sent | None:
        """Returns the winner, if there is one now, and raises if there will be none."""
        outcome = lane.outcome
        assert outcome is not None
        if self._chosen and self._chosen[0] is not lane.contender:
            self._dropped.append(lane)
            return None
        if isinstance(outcome, Sent):
            answer_is_coming = any(other.contender.final for other in self._lanes) and not self._chosen
            if not (answer_is_coming and self._situation.conversation.wants_tools(outcome.reply)):
                return outcome
            self._second_best = outcome
            return None
        if self._chosen or not isinstance(outcome, Exception):
            raise outcome
        # That an extra request was unaffordable is not why the call failed.
        is_aside = out_of_money(outcome) and lane.contender.rival is not None
        if not isinstance(self._second_best, Sent) and not (is_aside and self._second_best):
            self._second_best = outcome
        if self._waiting and gave_no_answer(outcome) and not self._is_out_of_time():
            await self._start(self._waiting.popleft(), final=lane.contender.final)
        if self._lanes:
            return None
        if isinstance(self._second_best, Sent):
            return self._second_best
        raise self._second_best or outcome

    def _is_out_of_time(self) -> bool:
        scope = current_scope()
        return scope is not None and scope.expired

    async def _race_if_due(self) -> float:
        """Returns the seconds until that is worth looking at again."""
        if self._chosen:
            for lane in self._lanes:
                if lane.contender is not self._chosen[0]:
                    lane.cancel()
            return inf
        situation, newest = self._situation, self._lanes[-1]
        wait = inf
        if situation.reserve and not self._asked_for_answer and not newest.contender.final:
            if only_reserve_left(situation.time_left, situation.reserve) and newest.contender.sent_at is not None:
                self._asked_for_answer = True
                await self._start(self._waiting.popleft() if self._waiting else self._last_resort(newest), final=True)
                return 0
            wait = max(situation.time_left - situation.reserve, 0.01)
        if not self._waiting or newest.contender.sent_at is None:
            return wait
        if newest.race_at is None:
            newest.race_at = newest.contender.sent_at + self._patience(newest.contender)
        if (early := newest.race_at - self._loop.now()) > 1e-6:
            return min(wait, early)
        if newest.contender.final or newest.contender.health.take_race():
            await self._start(self._waiting.popleft(), final=newest.contender.final)
        else:
            newest.race_at = self._loop.now() + max(0.05, self._patience(newest.contender) / 4)
        return 0

    def _last_resort(self, newest: _Lane) -> object:
        conversation = self._situation.conversation
        if conversation.next_model is None or conversation.held_by_server:
            return newest.contender.model
        self._order[id(conversation.next_model)] = len(self._order)
        return conversation.next_model

    def _patience(self, contender: Contender) -> float:
        situation = self._situation
        backup, _ = self._steps.of(situation.conversation.describe(self._waiting[0]))
        usual = contender.health.wait_before_race(backup)
        if contender.final:
            return min(usual or LONGEST_SILENCE, situation.time_left / 2)
        return usual or min(LONGEST_SILENCE, (situation.time_left - situation.reserve) / 2)

    async def _stop(self, winner: Sent | None) -> None:
        scope = current_scope()
        assert scope is not None
        lanes = self._dropped + self._lanes
        # Those that a later model beat, or that were silent to the end. Their steps see only a cancellation.
        silent = {
            lane.contender.health: lane.contender.info
            for lane in lanes
            if lane.contender.sent_at is not None and lane.contender not in self._chosen
            if (
                scope.expired
                if winner is None
                else self._order[id(lane.contender.model)] < self._order[id(winner.turn.model)]
            )
        }
        for health, info in silent.items():
            health.stayed_silent(join_path(scope.path, task_name(info)))
        for lane in lanes:
            lane.cancel()
        for lane in lanes:  # So that their holds are settled when the call returns.
            await self._loop.wait(lane.done, _STOP_GRACE, shielded=True)
