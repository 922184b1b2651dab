"""Every finding's code, with its meaning and its remedy. docs/findings.md is generated from here.

The rows below are Muster's own conclusions. Failures that are known by what they print are in
known_failures.py, and the audit's warnings in training_codes.py. A code can be in both: the
words here are then for Muster's own conclusion, and those of the known failure for a message.
"""

from muster_analysis.findings.kinds import Code, Kind
from muster_analysis.findings.known.gpus import P2P_REMEDY
from muster_analysis.findings.known_failures import KNOWN_FAILURES
from muster_analysis.findings.profile_codes import PROFILE_CODES
from muster_analysis.findings.training_codes import TRAINING_CODES

CODES: dict[str, Code] = {
    **KNOWN_FAILURES,
    "gpu-quarantined": Code(
        Kind.HARDWARE,
        "a GPU failed earlier in this boot and is kept out of use",
        "Reset the GPU or reboot; `muster doctor --retest` then admits it again.",
    ),
    "p2p-hang": Code(Kind.HARDWARE, "direct copies between two GPUs never finish", P2P_REMEDY),
    "p2p-slow": Code(
        Kind.HARDWARE,
        "direct copies between two GPUs are far slower than through the host",
        P2P_REMEDY,
    ),
    "p2p-unknown": Code(
        Kind.HARDWARE,
        "a pair of GPUs could not be probed",
        "Nothing is excluded for this; the rehearsal decides.",
    ),
    "gpu-busy": Code(
        Kind.HARDWARE,
        "someone else is using a GPU",
        "Add --wait to start when it is free, or --share-gpus to use it as it is, unprobed.",
    ),
    "gpu-throttled": Code(
        Kind.HARDWARE,
        "heat or power supply is slowing a GPU",
        "Check the fans, the airflow and the power supply.",
    ),
    "gpu-remap-pending": Code(
        Kind.HARDWARE,
        "a GPU waits for a reset to replace a bad row of memory",
        "New work is safe. Reset the GPU when it is next idle.",
    ),
    "pcie-narrow": Code(
        Kind.HARDWARE,
        "a GPU's PCIe link is narrower under load than it could be",
        "Reseat the card or its riser, and check which slots share lanes.",
    ),
    "gpu-mig": Code(
        Kind.SETUP,
        "a GPU is split with MIG, whose slices have no P2P and which Muster does not place jobs on",
        "Use whole GPUs, or turn MIG off with nvidia-smi -i GPU -mig 0.",
    ),
    "gpu-compute-mode": Code(
        Kind.SETUP,
        "a GPU's compute mode forbids or limits its use",
        "An administrator can change it with nvidia-smi -i GPU -c DEFAULT.",
    ),
    "too-few-gpus": Code(
        Kind.SETUP,
        "the job asks for more GPUs than there are",
        "Ask for fewer, or for a range such as --gpus 1:4. --gpus 0 runs on the CPU.",
    ),
    "visible-devices": Code(
        Kind.SETUP,
        "CUDA_VISIBLE_DEVICES names something that is not a GPU here",
        "List nvidia-smi's numbers or UUIDs, each once, or unset the variable.",
    ),
    "iommu-on": Code(
        Kind.SETUP,
        "an IOMMU translates traffic between GPUs, which can hang or corrupt PCIe P2P",
        "On bare metal, boot with iommu=pt or turn it off in the firmware (VT-d or AMD-Vi).",
    ),
    "acs-on": Code(
        Kind.SETUP,
        "PCIe ACS diverts traffic between GPUs through the CPU, which slows or hangs P2P",
        "On bare metal, turn ACS off in the firmware or with setpci.",
    ),
    "unsafe-setting": Code(
        Kind.SETUP,
        "the job's own NCCL variables leave P2P on for a faulty pair, or are misspelt",
        "Unset the variable and let Muster choose.",
    ),
    "unsafe-copies": Code(
        Kind.SETUP,
        "one process drives a faulty pair of GPUs, and no NCCL variable governs its copies",
        "Ask for fewer GPUs, or use DistributedDataParallel with one rank for each GPU.",
    ),
    "shm-removed-at-logout": Code(
        Kind.SETUP,
        "logind deletes a user's shared memory when they log out, which can crash their queued job",
        "Set RemoveIPC=no under [Login] in /etc/systemd/logind.conf, and restart systemd-logind. "
        "For one user, `loginctl enable-linger USER` is enough.",
    ),
    "ib-port-down": Code(
        Kind.SETUP,
        "an InfiniBand port is not active, so NCCL skips it",
        "Check the cable and the subnet manager, if the port is meant to be used.",
    ),
    "efa-unused": Code(
        Kind.SETUP,
        "the nodes have EFA, but NCCL uses plain sockets between them, which are far slower",
        "Install aws-ofi-nccl and put it on LD_LIBRARY_PATH. With NCCL_DEBUG=INFO, the NET/OFI "
        "lines say why it did not start.",
    ),
    "node-missing": Code(
        Kind.SETUP,
        "a node of a `muster run` on several nodes did not join in time",
        "Start the same command on every node, and let each reach node 0's port. "
        "--join-timeout gives them longer.",
    ),
    "node-refused": Code(
        Kind.SETUP,
        "a node came with another secret, other options or another version than node 0",
        "Give every node the same MUSTER_SECRET, options, Muster and torch.",
    ),
    "node-unreachable": Code(
        Kind.SETUP,
        "the job's nodes cannot all reach each other on any address",
        "Let the nodes open TCP connections to each other, on any port, over one IPv4 network.",
    ),
    "node-unfit": Code(
        Kind.SETUP,
        "a node cannot run this job as its owner",
        "Submit as an ordinary user who has an account on every node and can use the folder, the "
        "script, the interpreter and --output there, or choose nodes with --node.",
    ),
    "never-fits": Code(
        Kind.SETUP,
        "no set of nodes could ever run the job",
        "`muster nodes` shows what the cluster has.",
    ),
    "rehearsal-failed": Code(
        Kind.SETUP,
        "collectives failed on the chosen GPUs before the job began",
        "Run `muster doctor --retest`, and read the evidence. --no-preflight launches regardless.",
    ),
    "limit-exceeded": Code(
        Kind.CRASH,
        "the job needed more of a GPU's memory than its share",
        "Ask for a larger --gpu-share or a whole GPU, or use a smaller batch.",
    ),
    "rank-crashed": Code(
        Kind.CRASH,
        "a rank raised an exception or exited with an error",
        "Fix the error in this rank. Other ranks' connection errors only follow from it.",
    ),
    "rank-killed": Code(
        Kind.CRASH,
        "a signal ended a rank",
        "Find what sent the signal. SIGKILL often means that host memory ran out: look in dmesg.",
    ),
    "peer-lost": Code(
        Kind.CRASH,
        "the log shows only what followed from another process's failure",
        "Give `muster diagnose` the logs of every rank and node together, and their dmesg.",
    ),
    "cuda-error": Code(
        Kind.CRASH,
        "a CUDA call failed, for no reason that Muster knows",
        "CUDA_LAUNCH_BLOCKING=1 shows the true line. If that differs from run to run, look for an "
        "Xid in dmesg, and run `muster doctor`.",
    ),
    "nccl-warning": Code(
        Kind.CRASH,
        "NCCL warned of something that Muster does not know",
        "The first warning is usually the cause of later errors. NCCL_DEBUG=INFO shows what led "
        "up to it.",
    ),
    "node-lost": Code(
        Kind.CRASH,
        "a node went silent or restarted, and took its ranks with it",
        "Look at the node and its worker. With --max-restarts a job goes on elsewhere.",
    ),
    "launch-failed": Code(
        Kind.CRASH,
        "torchrun, or Muster's supervision of it, failed",
        "Read the evidence; --dry-run prints the command.",
    ),
    "collective-cycle": Code(
        Kind.HANG,
        "ranks wait for each other in a circle",
        "Make all ranks use their groups in one agreed order.",
    ),
    "rank-exited": Code(
        Kind.HANG,
        "a rank left while others still needed it",
        "Make all ranks take the same steps and stop together: broadcast or all-reduce the "
        "decision to stop, or to skip a batch.",
    ),
    "rank-stuck": Code(
        Kind.HANG,
        "ranks wait for one that does not come",
        "Look at where the rank stands. If such a pause is intended, raise --hang-timeout.",
    ),
    "collective-stalled": Code(
        Kind.HANG,
        "every rank has arrived, and nothing moves",
        "Check that all ranks pass the same arguments, such as src. If they do, a link has "
        "failed: run `muster doctor --retest`.",
    ),
    "rank-slow": Code(
        Kind.NOTICE,
        "ranks are waiting for one that has not arrived yet",
        "Nothing, if that is intended, as in evaluation or a checkpoint.",
    ),
    "no-progress": Code(
        Kind.NOTICE,
        "no rank has finished a step or a collective for far longer than usual",
        "Muster sees no wait, so it does not kill the job. If these lines should be quick, look "
        "for a rank that skipped a CUDA graph, a library's own collective, or a polled one.",
    ),
    "job-idle": Code(
        Kind.NOTICE,
        "no rank has done anything for a long time, and none waits in communication",
        "Muster does not kill such a job. `muster stacks` shows where it stands.",
    ),
    "rank-unwatched": Code(
        Kind.NOTICE,
        "Muster cannot see a rank's collectives",
        "Start Python without -I, -E or -S, and make wrappers add to PYTHONPATH, not replace it.",
    ),
    "time-limit": Code(
        Kind.NOTICE, "the job reached its --time", "Raise --time, or resume from a checkpoint."
    ),
    "gpu-idle": Code(
        Kind.NOTICE,
        "the job holds GPUs and uses none of them",
        "Check that the model is on the GPU. Run long work on the CPU with --gpus 0, and leave a "
        "shell that you no longer need.",
    ),
    "dependency-failed": Code(
        Kind.NOTICE,
        "a job named in --after did not succeed",
        "Mend that job, and submit both again.",
    ),
    "code-changed": Code(
        Kind.NOTICE,
        "the script was edited while the job waited, and the job runs it as it is now",
        "Submit with --snapshot to run the code as it was at submission.",
    ),
    "runs-in-copy": Code(
        Kind.NOTICE,
        "a node lacks the job's folder, so the job runs there in its unpacked snapshot",
        "What it writes to relative paths stays in that folder, on that node, until you remove it.",
    ),
    "sweep-held": Code(
        Kind.NOTICE,
        "a sweep's first five jobs all crashed in the same way, so the others do not start",
        "Mend the crash and run the sweep again, or let it go on with `muster release`.",
    ),
    "world-size-changed": Code(
        Kind.NOTICE,
        "a range of GPUs gave the job fewer ranks than it could have, or than it had before",
        "The global batch changes with the world size. Give --gpus one number to forbid that.",
    ),
    "cpu-job": Code(
        Kind.NOTICE,
        "--gpus 0 on a machine with GPUs runs on the CPU",
        "--gpus is a count. To choose GPU 0, use CUDA_VISIBLE_DEVICES=0 with --gpus 1.",
    ),
    "output-incomplete": Code(
        Kind.NOTICE,
        "a job's log, or a saved file, lacks part of the output",
        "Save the whole output, or run `muster doctor` on the machine.",
    ),
    "notice-failed": Code(
        Kind.NOTICE,
        "a notice to a --notify URL could not be sent",
        "The job is not affected. Try the URL with `apprise -vv -b test URL`.",
    ),
    "unrecognised": Code(
        Kind.NOTICE,
        "a file holds nothing that Muster recognises",
        "`muster diagnose --help` lists what Muster reads. A job's log says more with "
        "NCCL_DEBUG=INFO.",
    ),
    "simulated": Code(
        Kind.NOTICE,
        "the GPUs are simulated, and the ranks run on the CPU",
        "Leave out --simulate to use this machine's own GPUs.",
    ),
    "audit-incomplete": Code(
        Kind.NOTICE,
        "one of the audit's hooks failed and switched itself off",
        "The job is not affected. What the hook measures is shown as unknown.",
    ),
    **{
        name: Code(Kind.TRAINING, *words)
        for name, words in (TRAINING_CODES | PROFILE_CODES).items()
    },
}
