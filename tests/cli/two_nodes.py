"""Run `tcc ARGUMENTS --ray ...` on a two-node cluster, and kill one node during a trial.

This script must run in a private network namespace.
"""

import subprocess
import sys
import time

import psutil
from ray.cluster_utils import Cluster


def is_training(node):
    [raylet] = node.all_processes["raylet"]
    children = psutil.Process(raylet.process.pid).children()
    titles = " ".join(word for child in children for word in _get_command_line(child))
    return "_run_cpu_task" in titles or "_run_gpu_task" in titles


def _get_command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def main():
    head_options = {"num_cpus": 1, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head_options)
    worker_node = cluster.add_node(num_cpus=1, num_gpus=1)  # a logical resource: no GPU is needed
    command = [sys.executable, "-m", "tcc", *sys.argv[1:], "--ray", cluster.address]
    with subprocess.Popen(command) as search_process:
        while search_process.poll() is None and not is_training(worker_node):
            time.sleep(0.05)
        if search_process.poll() is None:
            cluster.remove_node(worker_node, allow_graceful=False)
            print("killed a node that was training", flush=True)
    cluster.shutdown()
    return search_process.returncode


if __name__ == "__main__":
    sys.exit(main())
