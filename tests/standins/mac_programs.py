"""Speaks as the macOS program that it is called as. Files under $MACBENCH_SYSROOT/state steer it."""

import datetime
import json
import os
import sys
import time
from pathlib import Path

STATE = Path(os.environ["MACBENCH_SYSROOT"]) / "state"
PINNED = "--samplers cpu_power,gpu_power,thermal -f plist -b 0 -i 250"


def state(name, default=""):
    return (STATE / name).read_text() if (STATE / name).exists() else default


def sysctl(_, *keys):
    values = {
        "machdep.cpu.brand_string": "Apple M4 Max",
        "hw.model": "Mac16,5",
        "hw.memsize": 2**36,
        "hw.perflevel0.name": "Performance",
        "hw.perflevel0.physicalcpu": 12,
        "hw.perflevel1.name": "Efficiency",
        "hw.perflevel1.physicalcpu": 4,
        "kern.osproductversion": "26.1",
        "kern.osversion": "25B78",
        "iogpu.wired_limit_mb": 0,
        "vm.swapusage": "total = 2048.00M  used = 1.50M  free = 2046.50M  (encrypted)",
    } | json.loads(state("sysctl", "{}"))
    print("\n".join(f"{key}: {values[key]}" for key in keys if key in values))


def pmset(_, what=""):
    answers = {
        "batt": f"Now drawing from '{state('supply', 'AC')} Power'\n -InternalBattery-0 (id=1)\t80%; charging",
        "adapter": " Wattage = 140W",
    }
    print(
        answers.get(
            what,
            (
                "Currently in use:\n Sleep On Power Button 1\n"
                f" sleep 1 (sleep prevented by powerd)\n {state('mode', 'powermode 2')}"
            ),
        )
    )


def ioreg(*_):
    print('+-o AGXAcceleratorG16X\n  {\n    "serial" = "C02SECRET"\n    "gpu-core-count" = 40\n  }')


def vm_stat():
    pages = {"Pages free": 2**21, "Pages active": 7, "Pages inactive": 2**19, "Pages speculative": 2**19}
    print("Mach Virtual Memory Statistics: (page size of 16384 bytes)")
    for name, count in (pages | {'"Translation faults"': 9, "Swapins": 10, "Swapouts": 20}).items():
        print(f"{name}:     {count}.")


def caffeinate(*arguments):
    (STATE / "caffeinate").write_text(" ".join(arguments))
    time.sleep(0 if "-t" in arguments else 120)


def sudo(flag, *command):
    if flag == "-v":
        with (STATE / "sudoers").open("a") as file:
            file.write("asked\n")
    elif (STATE / "sudoers").exists() and " ".join(command[1:]) == PINNED:
        os.execv(command[0], command)
    else:
        sys.exit("sudo: a password is required")


def macmon(*arguments):
    for _ in range(500):
        time.sleep(int(arguments[-1]) / 1e3)
        sample = {
            "cpu_power": 5.0,
            "gpu_power": 15.0,
            "ane_power": 0.0,
            "ram_power": 3.0,
            "all_power": 26.0,
            "sys_power": 41.0,
        }
        sample |= {
            "temp": {"cpu_temp_avg": 61.0, "gpu_temp_avg": None},
            "fans": [{"name": "left", "rpm": 2300}],
            "gpu_usage": [1400, 0.5],
        }
        print(json.dumps(sample | {"timestamp": datetime.datetime.now(datetime.UTC).isoformat()}), flush=True)


globals()[sys.argv[1]](*sys.argv[2:])
