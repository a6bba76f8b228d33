"""One call of `Trainer.fit`: resume, then step, log, evaluate and save until done.

Every process runs the same loop. Any decision that could differ between them is exchanged before it is acted on.
"""

import copy
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import NoReturn

import jax
import numpy as np

from jaxmp.checkpoint.runs import naming_a_whole_checkpoint
from jaxmp.data.examples import digest
from jaxmp.errors import JaxmpError, unknown
from jaxmp.kernels.array_ops import round_up
from jaxmp.nn.experts.usage import summary_of_load
from jaxmp.nn.setup import execution_of, placement_of, setup_of
from jaxmp.paths import as_typed
from jaxmp.sharding.hosts import Hosts
from jaxmp.training.buckets import choose_buckets
from jaxmp.training.divergence import CONCLUSIVE_SKIPS, LossMonitor, likely_causes
from jaxmp.training.evaluation import mean_scores
from jaxmp.training.feed import BatchBuilder, ReadyBatch, feed, shuffled
from jaxmp.training.flops import count_step
from jaxmp.training.job import Job
from jaxmp.training.logs import TENSORBOARD, Row, finite
from jaxmp.training.profiler import Profiler
from jaxmp.training.program import Metrics
from jaxmp.training.progress import Display, Meter
from jaxmp.training.result import RESERVED
from jaxmp.training.resuming import Start, how_to_start_afresh
from jaxmp.training.run_folder import RunFolder
from jaxmp.training.run_state import RunState, new_state
from jaxmp.training.shapes import ShapePlan
from jaxmp.training.signals import Signalled, deferred_signals, stop_if_signalled
from jaxmp.training.skips import MOST_IN_FLIGHT, TooManySkips
from jaxmp.training.step import TrainStep
from jaxmp.training.trackers import TrackedRun, Tracker

# Shapes are planned for a multiple of this many steps, so that slightly longer runs share their programs.
_PLANNED_STEPS_MULTIPLE = 256
_MAX_PLANNED_STEPS = 2**17  # a run may be given far more steps than it will take before it stops early


@naming_a_whole_checkpoint()
def fit(step: TrainStep, job: Job, history: list[Row]) -> RunState:
    """Run the job, and keep the run's logged rows in `history`."""
    with ExitStack() as stack:
        loop = _Loop(step, job, history, stack)
        try:
            loop.run()
        except Signalled as signalled:
            loop.stop_for_signal()
            signalled.obey()
        except TooManySkips:
            loop.check_for_divergence()
            loop.save_and_wait()
            raise
        return loop.state


class _Loop:
    def __init__(self, step: TrainStep, job: Job, history: list[Row], stack: ExitStack) -> None:
        self.step = step
        self.model = step.model
        self.job = job
        self.options = job.options
        self.history = history
        self.stack = stack
        self.hosts = Hosts(placement_of(self.model).mesh)
        self.order = shuffled(len(job.data), self.options.batch_size, step.seed)
        self.in_flight: deque[tuple[int, Metrics]] = deque()  # the steps whose metrics have not been read
        self.save_is_due = False
        self.is_stopped = False  # by a callback

        self.folder: RunFolder | None = None
        start = Start(RunState())
        if job.out is not None:
            fresh = new_state(self.model, step.others.modules, *self.hosts.on_first(self._describe_data))
            self.folder = RunFolder(job.out, step, job, self.hosts, stack)
            start = self.folder.open(fresh, history)
        self.state = start.state

        first_loss = next((row["loss"] for row in history if isinstance(row.get("loss"), float)), None)
        self.monitor = LossMonitor(step.count, first_loss, optimizer_has_changed=start.optimizer_has_changed)
        display = Display(step.count, job.steps, shown=self.options.progress and self.hosts.first)
        self.display = stack.enter_context(closing(display))
        self._announce_resuming()
        count_flops = partial(count_step, self.model, step.loss_fn, step.trainable, others=step.others.modules)
        self.meter = Meter(setup_of(self.model), count_flops)
        self.trackers = self._start_trackers()
        stack.enter_context(deferred_signals())

    def run(self) -> None:
        job, step = self.job, self.step
        if self.state.unevaluated is not None:
            self._report(self.state.unevaluated)

        numbers = range(step.count, max(job.steps, step.count))
        traces = job.out / TENSORBOARD if job.out is not None and self.options.profile else None
        profiler = self.stack.enter_context(closing(Profiler(traces, numbers)))
        if job.has_steps_left(step.count, self.state):
            self._take_steps(numbers, profiler)

        self.check_for_divergence()
        self.save_and_wait()
        stop_if_signalled(self.hosts, lambda: None)  # a signal during the last step still ends the program
        skips = self.monitor.skipped_in_a_row
        if skips >= CONCLUSIVE_SKIPS:
            raise JaxmpError(
                f"The last {skips} steps were skipped, because their loss or a gradient was not finite. The weights "
                f"are those from before them. {likely_causes(execution_of(self.model).dtype)}"
            )
        if self.is_stopped and step.count < job.steps:
            self.display.say(f"A callback stopped the run at step {step.count}.")
        elif step.count < job.steps:
            self.display.say(f"Stopped early: {self.options.best} was best at step {self.state.best_step}.")

    def stop_for_signal(self) -> None:
        self.save_and_wait()
        message = f"Stopped at step {self.step.count}."
        if self.folder is not None and self.folder.saved_step == self.step.count:
            message += " It is saved: run again to resume."
        self.display.say(message)

    def save_and_wait(self) -> None:
        """The last save of this call."""
        if self.folder is not None:
            self._start_saving(self.folder, is_last=True)
            self.folder.finish(self.monitor)

    def check_for_divergence(self) -> None:
        self._read_metrics()
        diagnosis = self.monitor.diagnose(self._loss_on_batch_of)
        if diagnosis is not None:
            self._stop_diverged(diagnosis)

    def _take_steps(self, numbers: range, profiler: Profiler) -> None:
        job, step = self.job, self.step
        builder = BatchBuilder(self.model, step.loss_fn, job.data, self._plan_shapes(), training=True)
        with feed(builder, self.order, numbers, step.seed) as batches:
            while job.has_steps_left(step.count, self.state) and not self.is_stopped:
                ready = self._next_batch(batches)
                if step.count == numbers.start:
                    templates = builder.build_templates(self.order, job.steps, ready.batch)
                    step._compile(templates, meanwhile=partial(self.meter.prepare, templates))
                self._after_step(self._take_step(ready, profiler))

    def _plan_shapes(self) -> ShapePlan:
        """The plan covers the run from step 0, so it does not depend on where the run resumes."""
        job = self.job
        steps = min(round_up(job.steps, _PLANNED_STEPS_MULTIPLE), _MAX_PLANNED_STEPS)
        buckets = choose_buckets(job.data, self.options.batch_size, packed=job.data.packs)
        return ShapePlan(job.data, buckets, job.packer, map(self.order, range(steps)))

    def _describe_data(self) -> tuple[dict[str, object], str]:
        """The facts that identify the training data, and a hash that identifies the evaluation."""
        job, options = self.job, self.options
        data = {
            "fingerprint": job.data.fingerprint(),
            "batch_size": options.batch_size,
            "seed": int(self.step.seed),
            # The order itself is noted, in case another release of Grain shuffles differently.
            "first_examples": self.order(0)[:8].tolist(),
            **job.data.further_facts(),
        }
        eval_data = None if job.eval_data is None else job.eval_data.fingerprint()
        return data, digest(options.best, options.maximize, eval_data, job.evaluation_fingerprint())

    def _start_trackers(self) -> list[Tracker]:
        if not self.options.report_to or not self.job.has_steps_left(self.step.count, self.state):
            return []
        self.state.tracking_id = self.state.tracking_id or self.hosts.on_first(lambda: uuid.uuid4().hex)
        name = "run" if self.job.out is None else self.job.out.absolute().name
        run = TrackedRun(self.state.tracking_id, name, self.job.record)
        names = self.options.report_to if self.hosts.first else ()
        return [self.stack.enter_context(Tracker(name, run)) for name in names]

    def _announce_resuming(self) -> None:
        if self.folder is None or self.folder.saved_step is None:
            return
        out, count = self.folder.path, self.step.count
        if self.job.has_steps_left(count, self.state):
            self.display.say(f"Resuming {as_typed(out)} from step {count}.")
        else:
            self.display.say(f"{out} has finished, at step {count}, so nothing is trained. {how_to_start_afresh(out)}")

    def _next_batch(self, batches: Iterator[ReadyBatch]) -> ReadyBatch:
        def fetch() -> ReadyBatch:
            if self.folder is not None:
                self.folder.check_last_save()
            return next(batches)

        try:
            return stop_if_signalled(self.hosts, fetch)
        except Exception:  # it is raised in every process
            self.save_and_wait()  # a bad example must not cost the steps before it
            raise

    def _take_step(self, ready: ReadyBatch, profiler: Profiler) -> Metrics:
        number = self.step.count
        profiler.before_step(number)
        with jax.profiler.StepTraceAnnotation("train", step_num=number + 1):
            metrics = self.step._take(ready.batch, ready.suspect)
        self.in_flight.append((self.step.count, metrics))
        profiler.after_step(number, metrics)
        self.meter.add(ready.batch, ready.counts)
        self.display.advance()
        return metrics

    def _after_step(self, metrics: Metrics) -> None:
        count = self.step.count
        self._read_metrics(leave=MOST_IN_FLIGHT)
        if self.monitor.needs_diagnosis:
            self.check_for_divergence()
        if self.folder is not None:
            self.folder.prune(self.monitor)

        if self.job.logs_at(count):
            self._read_metrics()
            self._report(self._row(metrics))
            self.meter.restart()

        if count % self.options.save_interval == 0:
            self.save_is_due = True
        if self.save_is_due and self.folder is not None:
            self._read_metrics()
            if not self.monitor.bad_in_a_row:  # otherwise the save waits until the weights are known to be good
                self._start_saving(self.folder)

    def _read_metrics(self, leave: int = 0) -> None:
        """Wait for the steps in flight, except the last `leave`, and take note of their losses."""
        while len(self.in_flight) > leave:
            count, metrics = self.in_flight.popleft()
            loss = float(metrics["loss"])
            skipped = bool(metrics["skipped"])
            self.monitor.note(count, loss, float(metrics["grad_norm"]), skipped)
            if not skipped:
                self.state.add_loss(loss)

    def _row(self, metrics: Metrics) -> Row:
        """The last step's row of the log, before evaluation."""
        row: Row = {
            "step": self.step.count,
            "loss": float(metrics["loss"]),
            "mean_loss": self.state.take_mean_loss(),
            "grad_norm": float(metrics["grad_norm"]),
        }
        for name in metrics:
            if name in ("loss_scale", "balance_loss") or name not in RESERVED:
                row[name] = float(metrics[name])
        if "expert_load" in metrics:
            row |= summary_of_load(np.asarray(metrics["expert_load"]))
        row["skipped"] = self.step.skipped
        if self.job.adamw is not None:
            # The schedule counts the updates before this step, and a skipped step makes none.
            updates = self.step.count - self.step.skipped
            earlier_updates = updates if metrics["skipped"] else updates - 1
            row["learning_rate"] = float(self.job.adamw.rate(earlier_updates, self.job.steps))
        return row | self.meter.read()

    def _report(self, row: Row) -> None:
        """Evaluate if that is due, log the row, and save if this step is the best so far."""
        state = self.state
        if self.job.evaluates_at(self.step.count):
            state.unevaluated = row  # a save during the evaluation keeps it, for the next start to finish
            row = self._evaluated(row)
        if state.unevaluated is not None:
            state.unevaluated = None
            if self.folder is not None:
                self.folder.saved_step = None  # a checkpoint of this step would lack the evaluation

        state.last_row = finite(row)
        self.history.append(state.last_row)
        if self.folder is not None:
            self.folder.log(row)
        self.display.show(row)
        for tracker in self.trackers:
            tracker.log(row)
        if self.folder is not None and state.best_step == row["step"]:
            self._start_saving(self.folder)
        if self.job.callbacks:
            self._call_back(state.last_row)

    def _call_back(self, row: Row) -> None:
        """Every process calls them, since one may compute with the model. If any asks to stop, all do."""

        def asks_to_stop() -> bool:
            answers = [callback(copy.deepcopy(row)) for callback in self.job.callbacks]
            return any(_is_true(answer) for answer in answers)

        try:
            self.is_stopped = any(self.hosts.together(asks_to_stop))
        except Exception:  # it is raised in every process
            self.save_and_wait()
            raise

    def _evaluated(self, row: Row) -> Row:
        """`row` with the evaluation's metrics. All processes use the first one's."""
        assert self.job.evaluate is not None
        best = self.options.best
        needs_best = self.options.patience is not None or best != "eval_loss"
        try:
            row = row | self.hosts.exchange(self.job.evaluate())[0]
            if needs_best and best not in row:
                raise unknown("metric for best", best, [name for name in row if name.startswith("eval_")])
        except Exception:
            if len(self.hosts) == 1:  # other processes might not have failed, and would not join the save
                self.save_and_wait()
            raise
        if best in row:
            self.state.add_score(row["step"], row[best], self.options.maximize)
        return row

    def _start_saving(self, folder: RunFolder, *, is_last: bool = False) -> None:
        self._read_metrics()
        folder.prune(self.monitor)
        self.save_is_due = False
        if not self.monitor.no_step_succeeded:
            folder.save(self.state, is_last=is_last)

    def _loss_on_batch_of(self, count: int) -> float:
        """The present weights' loss on the batch that step number `count` took."""
        examples = self.job.data.picked(self.order(count - 1))
        step = self.step
        return mean_scores(self.model, examples, step.loss_fn, self.job.microbatch_size, step.others.modules)["loss"]

    def _stop_diverged(self, diagnosis: str) -> NoReturn:
        """Leave the run so that it resumes from weights that were good."""
        sentences = [diagnosis]
        if self.folder is not None:
            kept = self.folder.roll_back(self.monitor.known_good_step)
            if kept is None:
                sentences.append("No checkpoint is from before that, so the run will start again.")
            else:
                sentences.append(
                    f"The checkpoint of step {kept}, from before that, is kept, and the run will resume from it."
                )
        sentences.append(likely_causes(execution_of(self.model).dtype))
        raise JaxmpError(" ".join(sentences))


def _is_true(answer: object) -> bool:
    """Other true values than booleans may be by chance, such as the count that a file's `write` returns."""
    return isinstance(answer, bool | np.bool_ | jax.Array) and np.asarray(answer).tolist() is True
