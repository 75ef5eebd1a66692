"""Run a sweep on a real one-node SLURM, preempt a job in it, and compare the results with a local sweep's.

Needs root and Debian's packages: apt install slurmctld slurmd slurm-client munge. The cluster listens on loopback only,
runs in a temporary directory and is stopped at the end.

    python scripts/slurm_check.py
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd
import torch
from stable_baselines3.common.save_util import load_from_zip_file

SWEEP_ARGUMENTS = [
    "train",
    "-m",
    "algo=rainbow",
    "env=cartpole",
    "seed=0,1",
    "total_timesteps=6000",
    "recipe.compile=false",
]
SWEEP_ARGUMENTS += ["eval.every=1000", "log_every=250", "wandb.mode=offline"]
TIMING_COLUMNS = ["time/fps", "time/time_elapsed", "time/train_seconds"]
INTERRUPT_STEP = 1500
TIMEOUT_SECONDS = 900

# The partition `urgent` preempts `main`. One CPU, so that the two cannot run in parallel.
SLURM_CONFIG = """\
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={directory}/munge.socket
SlurmUser=root
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
"""


def run_for_output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def wait_until(description: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Timed out waiting until {description}.")
        time.sleep(0.2)
    print(f"{description.capitalize()}.", flush=True)


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


@contextmanager
def start_process(*command: str | Path, log: Path) -> Iterator[subprocess.Popen]:
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        except BaseException:
            print(f"--- {log.name}\n{log.read_text()[-2000:]}", file=sys.stderr)
            raise
        finally:
            process.terminate()


@contextmanager
def start_cluster(directory: Path) -> Iterator[None]:
    (directory / "slurm.conf").write_text(SLURM_CONFIG.format(directory=directory, ports=find_free_ports(2)))
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)
    for name in ("state", "spool"):
        (directory / name).mkdir()
    # Isolates the check from a real cluster that this machine may belong to.
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        del os.environ[name]
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "-F", "-f", *(f"--{option}={directory}/munge.{suffix}" for option, suffix in files.items())]
    with ExitStack() as daemons:
        daemons.enter_context(start_process(*munged, log=directory / "munged.log"))
        wait_until("munge is up", (directory / "munge.socket").exists)
        daemons.enter_context(start_process("slurmctld", "-D", log=directory / "slurmctld.log"))
        daemons.enter_context(start_process("slurmd", "-D", "-N", "localhost", log=directory / "slurmd.log"))
        wait_until("the node is up", lambda: run_for_output("sinfo", "-h", "-p", "main", "-o", "%t") == "idle")
        try:
            yield
        finally:
            run_for_output("scancel", "--user=root")
            wait_until("the queue is empty", lambda: not run_for_output("squeue", "-h"))


def read_record(run: Path) -> dict:
    return json.loads((run / "run.json").read_text())


def read_last_step(run: Path) -> int:
    file = run / "progress.csv"
    return int(pd.read_csv(file)["time/total_timesteps"].max()) if file.exists() else 0


def start_requeued_jobs() -> None:
    """SLURM delays a requeued job by two minutes."""
    for job in run_for_output("squeue", "-h", "-r", "-t", "PENDING", "-p", "main", "-o", "%i").split():
        run_for_output("scontrol", "update", f"JobId={job}", "StartTime=now")


def interrupt_jobs(runs: list[Path], submitter: subprocess.Popen) -> None:
    """Stop each job once, past `INTERRUPT_STEP`, and return when the sweep has ended."""
    interruptions = [
        ("warned of its time limit", lambda job: ["scancel", "--signal=USR2", job]),
        ("preempted", lambda _: ["sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true"]),
    ]
    pending = dict(zip(runs, interruptions, strict=True))

    def has_ended() -> bool:
        start_requeued_jobs()
        for run in [run for run in pending if read_last_step(run) >= INTERRUPT_STEP]:
            description, command = pending.pop(run)
            run_for_output(*command(run_for_output("squeue", "-h", "-t", "RUNNING", "-o", "%i")))
            print(f"{run.name} is {description}.", flush=True)
        return submitter.poll() is not None

    wait_until("the sweep has ended", has_ended)
    if submitter.returncode != 0:
        sys.exit("The sweep failed.")


def compare_runs(local_run: Path, slurm_run: Path) -> None:
    weights = [load_from_zip_file(run / "model.zip", load_data=False)[1]["policy"] for run in (local_run, slurm_run)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    curves = [pd.read_csv(run / "progress.csv").drop(columns=TIMING_COLUMNS) for run in (local_run, slurm_run)]
    pd.testing.assert_frame_equal(*curves, assert_resumes_exactly=True)
    steps = [resume["step"] for resume in read_record(slurm_run)["resumes"]]
    if not steps or steps[0] < INTERRUPT_STEP:
        sys.exit(f"{slurm_run.name} did not resume from a checkpoint written on its signal.")
    print(f"{local_run.name}: resumed at steps {steps}, with the weights and curves of the uninterrupted run.")


def main() -> None:
    # So that SIGTERM also stops the daemons.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        sweep = [sys.executable, "-m", "sb3_qext", *SWEEP_ARGUMENTS]
        subprocess.run([*sweep, f"output_dir={directory}/local", "hydra.launcher.n_jobs=1"], check=True)
        names = json.loads((directory / "local/sweep.json").read_text())["runs"]
        # Only a signal writes a checkpoint here, so a resume shows that it did.
        slurm_command = [*sweep, f"output_dir={directory}/slurm", "hydra/launcher=slurm", "checkpoint.every=1000000"]
        with start_cluster(directory), start_process(*slurm_command, log=directory / "sweep.log") as submitter:
            interrupt_jobs([directory / "slurm" / name for name in names], submitter)
        for name in names:
            compare_runs(directory / "local" / name, directory / "slurm" / name)


if __name__ == "__main__":
    main()
