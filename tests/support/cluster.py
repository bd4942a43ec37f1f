"""As a script: runs its arguments against a Dask scheduler and two workers on loopback.

The workers can import neither TensorFlow nor TFF. It prints how many tasks each of them ran.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dask.distributed import Client

with tempfile.TemporaryDirectory() as folder:
    for module in ("tensorflow", "tensorflow_federated"):
        Path(folder, f"{module}.py").write_text("raise ImportError('not on workers')")
    file = f"{folder}/scheduler.json"
    common = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    worker = ["worker", "--nthreads", "1", "--no-nanny", "--local-directory", folder]
    path = os.pathsep.join([folder, *filter(None, [os.environ.get("PYTHONPATH")])])
    dask, environment = Path(sys.executable).with_name("dask"), {**os.environ, "PYTHONPATH": path}
    started = [
        subprocess.Popen([dask, *words, *common], env=environment, stderr=subprocess.DEVNULL)
        for words in (["scheduler", "--port", "0"], worker, worker)
    ]
    try:
        with Client(scheduler_file=file, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            flags = ["--runner=DaskRunner", f"--dask_client_address={client.scheduler.address}"]
            status = subprocess.run([*sys.argv[1:], *flags], stdout=subprocess.DEVNULL).returncode
            print(*client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    finally:
        for process in started:
            process.kill()
            process.wait()
sys.exit(status)
