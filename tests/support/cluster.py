"""A real Ray cluster on this machine, which talks to nothing else."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

from tests.support import processes


@contextlib.contextmanager
def local_ray(cpus):
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the clouds' metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        settings |= {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2", "RAY_enable_worker_prestart": "0"}
        settings |= {"AWS_EC2_METADATA_DISABLED": "true", "GLOO_SOCKET_IFNAME": "lo"}
        with mock.patch.dict(os.environ, processes.environment(HOME=home, **settings)):
            import ray

            with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
                ray.init(
                    "local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    object_store_memory=200 << 20,
                    _node_ip_address="127.0.0.1",
                )
                try:
                    yield ray
                finally:
                    ray.shutdown()
