"""What the numbers of NVIDIA's Xid errors mean."""

_XID = r"Xid \([^)]{0,40}\): "

# NVIDIA's catalogue, for the Xids that take a GPU out of use.
FATAL_XIDS = {
    79: "gpu-lost",
    **dict.fromkeys((48, 64, 95, 140), "gpu-ecc"),
    **dict.fromkeys(
        (46, 54, 62, 74, 109, 110, 119, 120, 136, 143, 150, 151, 155, 156, 158), "gpu-xid"
    ),
}
# Each of these is fatal or harmless, as its message says. NVML passes on only the number.
NVLINK_XIDS = range(144, 150)
# It tells what the driver asks for after another Xid: 1 to 4 are resets and a reboot.
RECOVERY_XID = 154
# Xids whose message makes them fatal.
FATAL_XID_MESSAGES = (
    _XID + rf"({'|'.join(map(str, NVLINK_XIDS))}),.{{0,120}}?(?<![Nn]on)(?<![Nn]on-)Fatal XC",
    _XID + rf"({RECOVERY_XID}),.{{0,120}}? to 0x[1-4]\(",
)
# NVIDIA's catalogue asks for no action on these, or they only accompany another.
MILD_XIDS = (
    14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 154, 157,
    160, 161,
)  # fmt: skip
# What the Xids that people meet most say, for a reader without the catalogue.
MEANINGS = {
    13: "a kernel did something illegal, usually through a bug of its own",
    31: "a kernel touched an address that is not mapped, usually through a bug of its own",
    43: "a program's fault stopped its own work",
    48: "a double-bit memory error",
    62: "the GPU's internal microcontroller halted",
    63: "a bad row of memory is to be replaced",
    64: "a bad row of memory could not be replaced",
    74: "an NVLink failed",
    79: "the GPU fell off the bus",
    92: "many single-bit memory errors",
    94: "a memory error that was contained in one program",
    95: "a memory error that could not be contained",
    109: "a context switch timed out",
    119: "the GPU's GSP firmware did not answer",
    120: "the GPU's GSP firmware crashed",
}


def pattern(code: str) -> str:
    """For the kernel's message of any Xid that has this finding's code."""
    return _XID + f"({'|'.join(str(x) for x, c in FATAL_XIDS.items() if c == code)})\\b"
