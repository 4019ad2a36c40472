"""The faults. Each strikes and undoes itself, without waiting for the system to recover."""

import contextlib
import random
import signal
import time
from collections.abc import Callable, Sequence

import psutil

from benchmarks.disk import Disk
from benchmarks.link import Link
from benchmarks.rig import Api, Process, RedisServer, Worker, wait_for
from tokenspool.tasks.models.on_demand import NotOnDemandError, OnDemand


def _is_engine(process: psutil.Process) -> bool:
    return any(word.endswith("engine.sock") for word in process.cmdline())


def _is_fork_server(process: psutil.Process) -> bool:
    """Its forks have its command line too."""
    lines = [" ".join(each.cmdline()) for each in (process, psutil.Process(process.ppid()))]
    return "fork_server" in lines[0] and lines[0] != lines[1]


class Faults:
    def __init__(
        self,
        redis: RedisServer,
        apis: Sequence[Api],
        workers: Sequence[Worker],
        disk: Disk,
        keep_writing: Callable[[float], None],
        draw: random.Random,
        lease: float,
    ):
        """A fault lasts in proportion to `lease`."""
        self._lease = lease
        self._redis, self._apis, self._workers = redis, apis, workers
        self._disk, self._keep_writing, self._draw = disk, keep_writing, draw
        self.by_name: dict[str, Callable[[], None]] = {
            "worker-killed": lambda: self._restart(self._busy_worker()),
            "worker-terminated": lambda: self._deploy(self._busy_worker()),
            "worker-frozen": lambda: self._freeze(self._busy_worker()),
            "api-killed": lambda: self._restart(draw.choice(apis)),
            "api-terminated": lambda: self._deploy(draw.choice(apis)),
            "messages-lost": self._lose_messages,
            "pubsub-dropped": self._drop_pubsub,
            "redis-killed": lambda: self._kill_store(redis),
            "power-cut": self._cut_power,
            "redis-full": self._fill,
            "all-killed": lambda: self._restart(redis, *apis, *workers),
            "all-frozen": self._freeze_all,
            "disk-full": self._fill_disk,
            "link-slow": self._slow_link,
            "engine-hung": self._hang_engine,
        }

    def add_engine_faults(self) -> None:
        """Add the faults of workers that start an engine, which are left to undo these."""
        del self.by_name["engine-hung"]  # An outside engine hangs when it is frozen.
        self.by_name |= {
            "engine-killed": lambda: self._strike_child(_is_engine, signal.SIGKILL),
            "engine-frozen": lambda: self._strike_child(_is_engine, signal.SIGSTOP),
            "attached-worker-killed": lambda: self._strike_child(self._is_worker, signal.SIGKILL),
        }

    def add_database_faults(self, postgres: Process) -> None:
        self.by_name |= {
            "database-killed": lambda: self._kill_store(postgres),
            "database-frozen": lambda: self._freeze(postgres),
        }

    def add_swap_faults(self, models: OnDemand, names: Sequence[str]) -> None:
        """Add the faults of supervisors that have more models than fit."""
        self.by_name.pop("engine-hung", None)  # Their forks do not have what makes a step hang.

        def in_a_swap(strike: Callable[[Worker, psutil.Process], object]) -> None:
            """Ask for a model that is not loaded, and strike once a worker is loading one."""

            def find() -> tuple[Worker, psutil.Process] | None:
                with contextlib.suppress(NotOnDemandError):  # Its supervisor is starting.
                    for name, status in models.statuses().items():
                        if status.state == "unloaded":
                            models.load(name)
                marks = str(self._redis.client.zrange("tokenspool:loading", 0, -1))
                pairs = ((worker, each) for worker in self._workers for each in worker.family())
                return next((pair for pair in pairs if f"-{pair[1].pid} " in marks), None)

            with contextlib.suppress(psutil.NoSuchProcess):
                strike(*wait_for(find, 300, "a swap"))

        def order(verb: Callable[[str], str]) -> None:
            with contextlib.suppress(NotOnDemandError):
                verb(self._draw.choice(names))

        self.by_name |= {
            "model-loaded": lambda: order(models.load),
            "model-unloaded": lambda: order(models.unload),
            "forked-worker-killed": lambda: self._strike_child(self._is_worker, signal.SIGKILL),
            "fork-server-killed": lambda: self._strike_child(_is_fork_server, signal.SIGKILL),
            "loader-killed-in-swap": lambda: in_a_swap(lambda _, loader: loader.kill()),
            "supervisor-killed-in-swap": lambda: in_a_swap(lambda own, _: self._restart(own)),
            "redis-killed-in-swap": lambda: in_a_swap(lambda *_: self._restart(self._redis)),
        }

    def _is_worker(self, process: psutil.Process) -> bool:
        return any(self._redis.client.scan_iter(f"tokenspool:worker:*-{process.pid}-*", 10_000))

    def _strike_child(self, is_meant: Callable[[psutil.Process], bool], number: int) -> None:
        """Signal such a descendant of a busy worker."""

        def strike() -> bool:
            for child in self._busy_worker().family()[1:]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if is_meant(child):
                        child.send_signal(number)
                        return True
            return False

        wait_for(strike, what=f"a child for {is_meant.__name__}")

    def _busy_worker(self) -> Worker:
        running = " ".join(map(str, self._redis.client.scan_iter("tokenspool:running:*", 10_000)))
        busy = [w for w in self._workers if any(f"-{each.pid}-" in running for each in w.family())]
        return self._draw.choice(busy or self._workers)

    @staticmethod
    def _restart(*processes: Process, pause: float = 0) -> None:
        for process in processes:
            process.kill()
        time.sleep(pause)
        for process in processes:
            process.start()

    @staticmethod
    def _deploy(process: Process) -> None:
        process.terminate()
        process.start()

    def _freeze(self, process: Process) -> None:
        process.signal_all(signal.SIGSTOP)
        # Sometimes a worker's leases lapse, and sometimes not.
        time.sleep(self._draw.uniform(0.8, 1.6) * self._lease)
        process.signal_all(signal.SIGCONT)

    def _until_started(self) -> None:
        """Wait for the processes that are starting, which would rightly refuse to."""
        assert all([each.url for each in self._apis] + [each.id for each in self._workers])

    def _kill_store(self, store: Process) -> None:
        self._until_started()
        self._restart(store, pause=self._draw.uniform(0, 0.8) * self._lease)

    def _freeze_all(self) -> None:
        self._until_started()
        processes = [*self._apis, *self._workers, self._redis]
        for process in processes:
            process.signal_all(signal.SIGSTOP)
        time.sleep(self._draw.uniform(0.8, 1.6) * self._lease)
        for process in self._draw.sample(processes, len(processes)):
            process.signal_all(signal.SIGCONT)

    def _hang_engine(self) -> None:
        """Have a step never end while the heartbeat goes on. The worker must give up by itself."""
        self._until_started()
        worker = self._busy_worker()
        worker.popen.send_signal(signal.SIGUSR1)
        with contextlib.suppress(TimeoutError):  # It may have no job left.
            worker.says("The step hangs", seconds=self._lease)
            worker.popen.wait(120)
        self._restart(worker)

    def _fill_disk(self) -> None:
        """Redis exits at the first write that fails, and can run again when there is room."""
        self._until_started()
        with self._redis.full_disk():
            time.sleep(self._draw.uniform(0.3, 1.4) * self._lease)
        self._restart(self._redis)

    def _slow_link(self) -> None:
        """Put a slow link in the place of Redis's socket, and have everyone connect anew."""
        self._until_started()
        usual, client = self._redis.folder / "sock", self._redis.client
        client.ping()  # Its own connection is made before, and stays.
        aside = usual.rename(usual.with_name("aside"))
        with Link(usual, f"unix://{aside}") as link:
            link.bytes_per_second, link.delay = self._draw.choice([50_000, 200_000]), 0.02
            client.client_kill_filter(_type="normal", skipme=True)
            time.sleep(self._draw.uniform(0.6, 1.2) * self._lease)
            link.bytes_per_second = None
            aside.replace(usual)
        client.client_kill_filter(_type="normal", skipme=True)

    def _lose_messages(self) -> None:
        """What is left when a process dies between the store and the broker."""
        for queue in self._redis.client.scan_iter("tokenspool:queue:*", 10_000):
            self._redis.client.delete(queue)

    def _drop_pubsub(self) -> None:
        self._redis.client.client_kill_filter(_type="pubsub")

    def _fill(self) -> None:
        self._redis.client.config_set("maxmemory", "1000")
        time.sleep(0.3 * self._lease)
        self._redis.client.config_set("maxmemory", "0")

    def _cut_power(self) -> None:
        """Everything dies in one instant, and what Redis had not synced is gone."""
        self._until_started()
        processes = [self._redis, *self._apis, *self._workers]
        self._keep_writing(0.3 * self._lease)
        self._redis.signal_all(signal.SIGKILL)
        for process in processes:
            process.kill()
        self._disk.cut_power(self._redis.folder)
        for process in processes:
            process.start()
