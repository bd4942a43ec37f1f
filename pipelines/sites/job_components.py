"""What a `job` runs inside FLARE. The messages are those of `train` and `site`, and travel as
FLARE's auxiliary requests. Paths and policy come from each party's own file, never from the job."""

import contextlib
import logging
import queue
import threading
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from keras_models.base import trust
from keras_models.base.errors import InputError, check_choice
from keras_models.core.tensorflow_compat import repair_eager_mode
from pipelines.options.commands import FILE_OPTIONS
from pipelines.options.option_files import as_options, read_toml
from pipelines.options.registry import load_method
from pipelines.sites.agent import Agent, open_agent
from pipelines.sites.agreement import agreed_dataset
from pipelines.sites.job import SETTINGS, check_job
from pipelines.sites.protocol import TIMED_LOG
from pipelines.sites.real_sites import RealSites
from pipelines.training import stage
from tff_algos.runtime.backends.sites import wire

_TOPIC, _CONTENT, _SITE_LOG = "fedweave", "content", "fedweave.log"
_log = logging.getLogger("fedweave")


class Train(Controller):
    """Trains the run of that name, or resumes it."""

    def __init__(self, run: str, sites: list[str], options: dict[str, Any]) -> None:
        super().__init__()
        self._run, self._sites, self._options = run, sites, options

    def start_controller(self, fl_ctx: FLContext) -> None:
        repair_eager_mode()

    def stop_controller(self, fl_ctx: FLContext) -> None:
        """Does nothing, since `control_flow` closes all that it opens."""

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        try:
            check_job(self._run, self._options)
            link = _AuxiliaryLink(fl_ctx.get_engine(), abort_signal)
            self._train(link, _settings(_local(fl_ctx), ("folder",)))
        except InputError as error:
            self.system_panic(str(error), fl_ctx)

    def _train(self, link: "_AuxiliaryLink", settings: dict[str, Any]) -> None:
        for name in settings:
            check_choice(f"key of {SETTINGS}:", name, ("folder", "trust", *FILE_OPTIONS))
        folder, trusted = Path(settings.pop("folder")), settings.pop("trust", [])
        if not load_method(self._options["method"]).takes_public_data:
            settings.pop("public_data", None)

        def connect(_: Path) -> Any:
            return contextlib.nullcontext((link, self._sites))

        out = folder / "runs" / self._run
        with trust.only(trusted.split(",") if isinstance(trusted, str) else trusted):
            run = stage.existing_run(out, resume=True)
            resumed = run.dataset_if_there() if run else None
            options = self._options | settings
            sites = RealSites(agreed_dataset(folder, connect, options, resumed), connect)
            stage.train_and_evaluate(sites, out, True, options)


class _AuxiliaryLink:
    """Carries a `Session`'s messages as FLARE's auxiliary requests."""

    def __init__(self, engine: Any, abort: Signal) -> None:
        self._engine, self._abort = engine, abort
        self.progress: dict[str, Any] = {}

    def why_late(self, site: str) -> str:
        return "FLARE has brought no answer from it"

    def ask(self, site: str, content: bytes, seconds: float, stop: threading.Event) -> bytes | None:
        if self._abort.triggered:
            raise InputError("The job was aborted. Submit it again to resume it.")
        with self._engine.new_context() as context:
            request = Shareable({_CONTENT: content})
            replies = self._engine.send_aux_request([site], _TOPIC, request, seconds, context, True)
        answer = (replies or {}).get(site, {}).get(_CONTENT)
        return bytes(answer) if isinstance(answer, bytes | bytearray | memoryview) else None


class Site(Executor):
    """Answers `Train` from the file that this site's operator has named."""

    def __init__(self) -> None:
        super().__init__()
        self._open = contextlib.ExitStack()

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        return make_reply(ReturnCode.TASK_UNKNOWN)  # tasks are polled, which is slow

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            self._agent = self._start(fl_ctx)
            fl_ctx.get_engine().register_aux_message_handler(_TOPIC, self._answer)
        elif event_type == EventType.END_RUN:
            self._open.close()

    def _start(self, fl_ctx: FLContext) -> Agent | None:
        # FLARE sends its error log to the server, and our messages may quote a cell.
        _log.handlers = [logging.FileHandler(_local(fl_ctx).parent / _SITE_LOG, encoding="utf-8")]
        _log.handlers[0].setFormatter(logging.Formatter(*TIMED_LOG))
        _log.propagate = False
        _log.setLevel(logging.INFO)
        try:
            repair_eager_mode()
            settings = _settings(_local(fl_ctx), ("input", "state"))
            name, file = fl_ctx.get_identity_name(), settings.pop("input")
            state = Path(settings.pop("state"))
            return self._open.enter_context(open_agent(name, file, state, settings))
        except Exception as error:
            _log.error("%s", error, exc_info=not isinstance(error, InputError))
            return None

    def _answer(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        if not self._agent:
            reason = f"it could not start, and its own {_SITE_LOG} says why"
            return Shareable({_CONTENT: wire.encode({"failed": reason})})
        answers = queue.SimpleQueue[bytes]()
        self._agent.submit(bytes(request[_CONTENT]), answers.put)
        return Shareable({_CONTENT: answers.get()})


def _local(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_engine().get_workspace().get_site_config_dir())


def _settings(local: Path, needed: tuple[str, ...]) -> dict[str, Any]:
    """Reads this party's own settings, which must have a path under each `needed` key."""
    settings = as_options(read_toml(local / SETTINGS, f'`{needed[0]} = "/a/path"`'))
    for name in needed:
        if not isinstance(settings.get(name), str):
            raise InputError(f'{local / SETTINGS} needs a line like `{name} = "/a/path"`.')
    return settings
