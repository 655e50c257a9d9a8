"""Who is timed on each layer. torch is imported only in the child process that measures."""

import importlib.util
from collections.abc import Sequence

from ortops._bench.layers.catalog import CPU_LAYERS, LAYERS, VARIANTS, random_workloads
from ortops._bench.layers.workload import Workload
from ortops._bench.results import Row
from ortops._bench.suite import Suite, Task


class LayerSuite(Suite[Workload]):
    packages = ("torch", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "fa3-fwd")
    patience = 45
    has_ceilings = True

    def workloads(self) -> Sequence[Workload]:
        return LAYERS if self.machine.device == "cuda" else CPU_LAYERS

    def peers(self, work: Workload) -> list[str]:
        """Everything installed that can compute this workload on a GPU, ours aside."""
        if work.form == "no cache":
            return ["sdpa"]
        if work.form == "read-only" or work.grouped:
            return []
        peers = ["ort:default", "ort:no-xqa", "ort:flash"]
        if work.block_size or work.cache or work.window > 0 or work.head_size > 256:
            return peers
        if importlib.util.find_spec("fa3_fwd_interface"):
            peers += ["fa3:whole", "bare:fa3"]
        new, total = work.lengths[0]
        if not work.softcap and new in (1, total):  # torch aligns its causal mask top-left
            peers.append("bare:cudnn")
        return peers

    def tasks(self) -> list[Task[Workload]]:
        tasks = []
        for work in self.workloads():
            row = Row(work.name, work.bytes_read, work.flops, work.twin.name if work.twin else "")
            if self.machine.device == "cpu":  # a CPU's speed drifts more, so its peers take turns
                tasks.append(Task(work, row, ("ort:default", "ours")))
            else:
                tasks += [Task(work, row, (peer,)) for peer in (*self.peers(work), "ours")]
        return tasks

    def measure(self, task: Task[Workload]) -> Row:
        from ortops._bench.layers.trials import measure_layer

        return measure_layer(task.subject, task.peers, self.machine, task.blank_row())

    def calibrate(self) -> dict[str, float]:
        from ortops._bench.layers.trials import ceilings, require_device

        require_device(self.machine.device)
        return ceilings(self.machine) if self.has_ceilings and self.machine.device == "cuda" else {}

    def can_go_on(self) -> bool:
        from ortops._bench.layers.trials import require_device

        try:
            self.machine.synchronize()
            require_device(self.machine.device)
        except RuntimeError:
            return False
        return True


class VariantSuite(LayerSuite):
    needs_gpu = True
    has_ceilings = False

    def workloads(self) -> Sequence[Workload]:
        return VARIANTS

    def peers(self, work: Workload) -> list[str]:
        return ["ort:flash"] * work.force_sm80 + ["sdpa"] * work.backward


class SweepSuite(LayerSuite):
    has_ceilings = False

    def workloads(self) -> Sequence[Workload]:
        return random_workloads(self.seed, self.count, self.machine.device)

    def peers(self, work: Workload) -> list[str]:
        return ["ort:default"]
