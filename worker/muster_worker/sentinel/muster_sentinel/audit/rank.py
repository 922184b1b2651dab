"""One rank's audit: what the hooks call, and the description that the sentinel writes."""

from __future__ import annotations

import _thread
import collections
import contextlib
import math
import os
import sys
import time
from typing import Any, Callable

from ..main_thread import clean
from . import batches, devices, models, places, sampling, timing
from .feeding import Feeding
from .gpu_memory import GpuMemory
from .gradients import Discards
from .loss import Loss
from .optimizers import Optimizers, parameters_of
from .overflow import BadLosses, Skips
from .pace import Pace
from .passes import ORDER_BATCHES
from .peers import Peers
from .saves import Saver, Saves
from .usage import Growth, Usage
from .wall_clock import WallClock

# In place of the result of a call that raised.
RAISED: Any = object()
# Any more count as part of the last.
MAX_TRAININGS = 32
# What is kept of a training once two more have begun, so that the description stays small.
_BRIEF = ("steps", "optimizer", "learning_rate", "mean", "bad_losses", "skips", "discards")


class Audit:
    def __init__(
        self, tally: sampling.Tally, missing: dict[str, Exception], in_backward: Callable[..., None]
    ) -> None:
        self.failed: dict[str, str] = {}
        # Set for the writer, which clears it.
        self.is_urgent = False
        # For a process that becomes a rank if it trains.
        self.on_training: Callable[[], None] | None = None
        self.earlier_steps = 0
        self._tally, self._missing, self._in_backward = tally, missing, in_backward
        self._facts: dict[str, Any] = {}
        self._torch: Any = sys.modules["torch"]
        self._values = devices.Values(self._torch)
        self._usage, self._optimizers, self._gpus = Usage(), Optimizers(), GpuMemory(self._torch)
        self._thread = _thread.get_ident()
        self._replicas = models.Replicas()
        self._earlier: list[dict[str, Any]] = []
        self._backward_running = self._fetching = False
        self._pace, self._wants_loss = Pace(), False
        self._begin_training(None, None)

    def _begin_training(self, feeding: Feeding | None, since: float | None) -> None:
        torch, values, tally = self._torch, self._values, self._tally
        self._feeding, self._loss = Feeding(torch, values, feeding), Loss(values)
        self._peers, self._clock, self._growth = Peers(), WallClock(tally, since), Growth()
        self._bad_losses = BadLosses(torch, values, tally, self._hurry)
        self._skips, self._discards, self._saves = Skips(torch, values, tally), Discards(), Saves()
        # The last step for which a new pass keeps the audit awake, and one that it woke within.
        self._awake_until = self._partial_step = self._updated_at = 0
        self._timing: timing.Timing | None = None
        self._timed: timing.TimedStep | None = None
        self._recent_backwards: collections.deque[int] = collections.deque(maxlen=64)
        self._has_backward = self._has_called_model = False
        self._learning_rate: float | None = None
        self._sampled_steps = 0

    def _hurry(self) -> None:
        self.is_urgent = True

    def fail(self, part: str, error: Exception) -> None:
        self.failed[part] = clean(f"{type(error).__name__}: {error}"[:300])
        self._timed = None

    def _try(self, part: str, action: Callable[..., Any], *args: Any) -> None:
        if part not in self.failed:
            try:
                action(*args)
            except Exception as error:
                self.fail(part, error)

    def joining(self, rank: int, world_size: int) -> None:
        launched = {
            field: int(os.environ[name])
            for field, name in (("launched_rank", "RANK"), ("local_rank", "LOCAL_RANK"))
            if os.environ.get(name, "").isdigit()
        }
        place = places.describe(places.user_place())
        self._facts["joining"] = dict(launched, rank=rank, world_size=world_size, at=place)

    # Loaders.

    def loader_made(self, args: Any, result: Any) -> None:
        if result is not RAISED:
            self._feeding.loader_made(args[0])

    def pass_began(self, args: Any, result: Any) -> None:
        if result is RAISED or len(args) < 2:
            return
        if not self._torch.is_grad_enabled() and _thread.get_ident() == self._thread:
            self._clock.evaluating()
        if not self._feeding.pass_began(args[0], args[1], self._tally.steps):
            return
        tally = self._tally
        self._awake_until = tally.steps + ORDER_BATCHES + 1
        if tally.resting:
            tally.resting, tally.last_restful, self._partial_step = False, 0, tally.steps + 1

    def ran_out(self, iterator: Any) -> None:
        self._feeding.ran_out(iterator)
        one, tally = Feeding.pass_of(iterator), self._tally
        whole = one and one.began_at_step == tally.steps and _thread.get_ident() == self._thread
        if whole and iterator._num_yielded > tally.backwards:
            self._clock.evaluating()

    def indices_drawn(self, args: Any, indices: Any) -> None:
        if indices is not RAISED and (one := Feeding.pass_of(args[0])):
            one.indices.append(indices)

    def iteration_begins(self, args: Any, kwargs: Any) -> Any:
        timed = self._timed_here()
        return (timed, timed.mark()) if timed and not self._fetching else None

    def iteration_began(self, token: Any, iterator: Any) -> None:
        timed, began = token
        timed.fetches.append((True, began, timed.mark()))

    def fetch_begins(self, args: Any, kwargs: Any) -> Any:
        one = Feeding.pass_of(args[0])
        if one is None or self._fetching:  # a dataset may read from a loader of its own
            return None
        self._feeding.note_wait(one)
        if _thread.get_ident() != self._thread:
            if self._tally.steps:
                self._facts["loads_in_thread"] = True
            return one, args[0], None, None
        self._fetching, timed = True, self._timed
        return one, args[0], timed, timed and timed.mark()

    def fetch_ended(self, token: Any, batch: Any) -> None:
        one, iterator, timed, began = token
        self._fetching = False
        if timed:
            restarting = bool(one.workers) and (batch is RAISED or iterator._num_yielded == 1)
            timed.fetches.append((restarting, began, timed.mark()))
        if batch is RAISED:
            self.ran_out(iterator)
            return
        self._tally.loaded = batch
        if wanted := self._feeding.fetched(one, iterator, batch):
            self._try("fingerprints", one.look_into, *wanted)

    # Models.

    def data_parallel_made(self, args: Any, result: Any) -> None:
        if result is not RAISED and "data_parallel" not in self._facts:
            place = places.describe(places.user_place())
            self._facts["data_parallel"] = {"at": place, "gpus": len(args[0].device_ids)}

    def ddp_made(self, args: Any, result: Any) -> None:
        if result is not RAISED:
            self._replicas.add(args[0], self._tally.steps)
            self._try("GPU memory", self._look_before_training, args[0])

    def _look_before_training(self, ddp: Any) -> None:
        if not self._tally.steps and self._gpus.look_before_training(ddp):
            self._hurry()

    def forward_begins(self, args: Any, kwargs: Any) -> None:
        inputs = (*args[1:], kwargs) if kwargs else args[1:]
        tensors = batches.tensors_in(inputs, self._torch.Tensor)
        shape = self._tally.given = batches.shape_of(tensors)
        training = self._torch.is_grad_enabled()
        self._tally.inputs = tensors if training else None
        if self._tally.resting:
            return
        if not self._has_called_model:
            self._has_called_model = True
            self._try("GPU memory", self._look_before_training, args[0])
        first, steps = True, self._tally.steps
        for replica in self._replicas.live if training else ():
            if replica.model() is args[0]:
                replica.trained_through = True
                if shape:
                    self._try("fingerprints", replica.inputs.look, inputs, tensors, self._values)
                if steps < sampling.DENSE_STEPS:
                    self._try("checksums", replica.check_buffers, steps, self._values)
                break
            first = first and not replica.trained_through
        if first and training and shape:
            self._feeding.model_called(shape)

    # Backward passes.

    def scaled(self, args: Any, result: Any) -> None:
        if result is not RAISED and len(args) > 1:
            self._loss.scaled(args[1], result)

    def scale_updating(self, scaler: Any) -> None:
        tally = self._tally
        self._skips.updating(scaler)
        unmoved = tally.backwards and tally.steps == self._updated_at
        if unmoved and tally.optimizer in getattr(scaler, "_per_optimizer_states", ()):
            tally.backwards, self._partial_step = 0, tally.steps + 1
            self._discards.excuse_step()
            self._loss.skip_step()
            self._clock.step_ended()
        self._updated_at = tally.steps

    def check_loss(self, args: Any) -> None:
        self._bad_losses.backward_begins(args[0] if args else None)

    def clearing(self, args: Any, kwargs: Any) -> Any:
        return self._discards.clearing(self._optimizers.counted(), self._tally.backwards)

    def cleared(self, token: Any, result: Any) -> None:
        self._discards.cleared(token)

    def backward_begins(self, args: Any, kwargs: Any) -> Any:
        if self._backward_running:  # activation checkpointing nests them
            return None
        if self.on_training:
            wake, self.on_training = self.on_training, None
            wake()
        loss = args[0] if args else kwargs.get("tensors")
        if isinstance(loss, (list, tuple)) and len(loss) == 1:
            loss = loss[0]
        weights = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
        # Here and not at the step's end, where a sharded optimizer has yet to share its updates.
        if not self._tally.backwards and models.is_checked(self._tally.steps):
            for replica in self._replicas.live:
                self._try("checksums", replica.check, self._tally.steps, self._torch, self._values)
        self._tally.backwards += 1
        self._feeding.backward_began()
        self._try("bad losses", self._bad_losses.backward_begins, loss)
        self._try("loss", self._loss.backward_begins, loss, weights is not None)
        watching = None
        if self._timed and self._replicas.live:
            groups = self._replicas.groups()
            watching = self._peers.backward_begins(self._timed, loss, groups, self._in_backward)
        self._has_backward = self._backward_running = True
        return watching or ()

    def gradients_computed(self) -> None:
        self._peers.gradients_computed(self._timed)

    def backward_ended(self, token: Any, result: Any) -> None:
        self._backward_running = False
        self._try("gradients", self._discards.backward_ended)
        if token:
            self._peers.backward_ended(token, result is not RAISED)

    # Collectives.

    def _timed_here(self) -> timing.TimedStep | None:
        timed = self._timed
        if timed is None or _thread.get_ident() == self._thread:
            return timed
        # A GPU's backward pass runs on a thread of autograd's, which Python did not start.
        helping = self._backward_running and timed.clock.on_gpu
        return timed if helping and self._torch._C._current_graph_task_id() >= 0 else None

    def collective_begins(self, args: Any, kwargs: Any, operation: str) -> Any:
        peers, in_backward = self._peers, self._backward_running
        timed = None if peers.in_collective or self._fetching else self._timed_here()
        if timed is None:
            return None
        # DDP's hooks for gradients may be the user's own.
        source = peers.sources.of_caller(operation, in_backward and bool(kwargs.get("async_op")))
        if not self._replicas.live and peers.reducers is None:
            has_gradients = self._tally.backwards and not in_backward
            optimizer = self._optimizers.counted() if has_gradients else None
            peers.note_reducers(source, operation, args, kwargs, optimizer)
        return peers.collective_begins(timed, source)

    def wait_begins(self, args: Any, kwargs: Any) -> Any:
        return self._peers.wait_begins(self._timed_here(), args[0])

    def collective_ended(self, token: Any, result: Any) -> None:
        self._peers.collective_ended(token, result)

    # Saving.

    def save_begins(self, args: Any, kwargs: Any, saver: Saver) -> Any:
        return self._saves.begins(self._torch, saver, saver.path(args, kwargs), self._tally.steps)

    def save_ended(self, token: Any, result: Any) -> None:
        seconds = self._saves.ended(token[1])
        if _thread.get_ident() == self._thread:
            self._clock.saved(token[0], seconds)

    # Steps.

    def optimizer_made(self, args: Any, result: Any) -> None:
        tally = self._tally
        if result is RAISED or not self._optimizers.begins_a_training(args[0], tally.steps):
            return
        if len(self._earlier) + 1 >= MAX_TRAININGS:
            return
        ended = self.describe()
        older = [{key: one.get(key) for key in _BRIEF} for one in ended.pop("earlier")]
        self._earlier = [*older, ended]
        if self._timing:
            self._timing.close()
        self._optimizers.retire()
        self._replicas.keep_new(tally.steps)
        self.earlier_steps += tally.steps
        tally.reset()
        self._begin_training(self._feeding, time.perf_counter())

    def stepped(self, optimizer: Any) -> None:
        optimizers, tally = self._optimizers, self._tally
        # A subclass's step calls its parent's, and a model's parts may have an optimizer each.
        if self._has_backward and not self._tally.backwards:
            return
        if optimizer is optimizers.counted():
            tally.steps += 1
        elif steps := optimizers.steps_of_successor(tally.steps, tally.backwards):
            self._count_steps_of(optimizer)
            tally.steps += steps
        else:
            self._discards.excuse_step()
            return
        step, backwards, tally.backwards = tally.steps, tally.backwards, 0
        if not tally.resting:
            whole = step != self._partial_step
            if whole:
                self._recent_backwards.append(backwards)
            if not self._feeding.step_ended(step, backwards, whole) and self._timed:
                self._timed.spoiled = True
            divided, fed = self._loss.was_divided_by(backwards), self._feeding.step_batches
            self._try("gradients", self._discards.step_ended, backwards * whole, divided, fed)
            self._look_closely(optimizer)
        rivalled = optimizers.rival_steps > 0 and optimizers.rival_at == step - 1
        wanted, self._wants_loss = self._wants_loss, False
        wake_at = (
            step + 1 if step < self._awake_until or wanted else sampling.next_sampled(step + 1)
        )
        tally.resting, tally.last_restful = wake_at > step + 1, wake_at - 2
        sampled = sampling.is_sampled(step + 1)
        self._try("loss", self._loss.step_ended, step, rivalled, sampled, wanted)
        self._values.collect()
        if self._timing:
            timed = sampled and step >= timing.WARM_UP_STEPS
            self._timed = self._timing.advance(self._timed, step + 1 if timed else None)
        self._try("wall clock", self._clock.step_ended)

    def _count_steps_of(self, optimizer: Any) -> None:
        self._gpus.trains(parameters_of(optimizer))
        if self._timing:
            self._timing.close()
            self._feeding.optimizer_changed()
        gpu = self._gpus.first
        clock = devices.HostClock() if gpu is None else devices.GpuClock(self._torch.cuda, gpu)
        self._timing = timing.Timing(clock, self._peers.sources, self._clock.stretches.timed)
        self._timed = None
        self._optimizers.count(optimizer)
        self._tally.optimizer, self._thread = id(optimizer), _thread.get_ident()
        self._facts.update(
            optimizer=type(optimizer).__name__, threads=self._torch.get_num_threads()
        )

    def _look_closely(self, optimizer: Any) -> None:
        self._peers.step_ended()
        rate: Any = optimizer.param_groups[0].get("lr")
        if isinstance(rate, (int, float)):
            self._note_rate(rate)
        elif self._values.can_read(rate) and not rate.dim():
            self._values.read(rate, self._note_rate)
        if self._tally.steps == timing.WARM_UP_STEPS:
            self._usage.training_began(self._feeding.worker_pids)
        if self._tally.steps >= self._growth.next_step:
            self._try("memory", self._note_memory)
        if self._gpus.is_due():
            self._try("GPU memory", self._gpus.read)

    def _note_memory(self) -> None:
        self._growth.add(self._tally.steps, self._gpus.allocated_bytes())

    def _note_rate(self, rate: float) -> None:
        if math.isfinite(rate):
            self._learning_rate = max(float(rate), self._learning_rate or 0.0)

    # For the sentinel.

    def want_loss(self) -> None:
        """Wake for one step, and read its loss."""
        self._wants_loss, self._tally.last_restful = True, 0

    def pace(self) -> dict[str, Any] | None:
        tally = self._tally
        if not (tally.steps and tally.stepped_at):
            return None
        now = time.perf_counter()
        fields = self._pace.describe(tally.steps, tally.stepped_at, tally.earlier_data_s, now)
        fields["loss_step"], fields["loss"] = self._loss.latest
        return fields

    def latest_pauses(self) -> list[tuple[int, float, float]]:
        """For each, how many steps ago and when its step ended, and its seconds."""
        steps, pauses = self._tally.steps, self._clock.latest_pauses.copy()
        return [(steps - step, ended_at, seconds) for step, ended_at, seconds in pauses]

    def look_at_pause(self) -> None:
        if self._clock.is_overdue():
            self._try("wall clock", self._clock.sample, sys._current_frames().get(self._thread))

    def flush(self) -> None:
        """Take in the last batch, and what the GPU has finished."""
        self._try("loaders", self._feeding.note_last, self._tally.loaded, self._tally.given)
        # After a CUDA error, every call to it raises.
        if self._timing and _thread.get_ident() == self._thread:
            with contextlib.suppress(Exception):
                self._values.collect()
                self._timing.collect()
                self._gpus.read()

    def describe(self) -> dict[str, Any]:
        """From any thread. It touches neither torch nor CUDA."""
        for part, error in self._missing.items():
            if part not in self.failed:
                self.fail(part, error)
        fields = dict(self._facts.copy(), steps=self._tally.steps, earlier=self._earlier)
        fields.update(self._gpus.facts.copy())
        self._try("description", self._describe_training, fields)
        fields["failures"] = [{"part": p, "error": e} for p, e in self.failed.copy().items()]
        return fields

    def _describe_training(self, fields: dict[str, Any]) -> None:
        self._usage.sample(self._feeding.worker_pids, self._tally.steps > self._sampled_steps)
        self._sampled_steps = self._tally.steps
        backwards = sorted(self._recent_backwards.copy())
        fields.update(
            self._usage.describe(),
            feed=self._feeding.describe(),
            learning_rate=self._learning_rate,
            backwards_per_step=backwards[len(backwards) // 2] if backwards else 0,
            loss=self._loss.describe(),
            replicas=[replica.describe() for replica in self._replicas.live],
            bad_losses=self._bad_losses.describe(),
            skips=self._skips.describe(),
            discards=self._discards.describe(),
            saves=self._saves.describe(),
            times=self._clock.describe(),
            stretches=self._clock.stretches.describe(),
            **self._peers.describe(),
            **self._growth.describe(),
            **(self._timing.describe() if self._timing else {}),
        )
