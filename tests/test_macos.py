"""The whole macOS path on stand-ins, and on a real Mac where there is one."""

import json
import os
import pty
import shutil
import subprocess
import sys
import threading

import pytest
from helpers import MACBENCH, STANDINS, cli, codes, single, wait_for
from virtual import START_NS, simulate

import macbench
from macbench.core.plan import Point
from macbench.core.records import Reading
from macbench.telemetry import darwin, machine, processes

PROGRAMS = (
    "usr/sbin/sysctl usr/sbin/ioreg usr/bin/pmset usr/bin/vm_stat "
    "usr/bin/caffeinate usr/bin/sudo opt/homebrew/bin/macmon"
)
LIBRARIES = (
    "usr/lib/libSystem.B.dylib usr/lib/libIOReport.dylib "
    "System/Library/Frameworks/CoreFoundation.framework/CoreFoundation"
)
GPU = "GPU Energy,nJ,15e9\nGPU0,mJ,15000\nGPU SRAM0,mJ,300\n"
# Each chip draws 5 W on its CPU, 15 W on its GPU, 1 W on its ANE and 3 W on its memory, among
# channels that repeat those.
CHIPS = {
    "base": {
        "Energy Model": f"{GPU}ECPU0,mJ,900\nCPU Energy,mJ,5000",
        "PMP": "ANE,mJ,1000\nDRAM,mJ,3000\nGPU,mJ,15000",
    },
    "max": {"Energy Model": f"{GPU}PACC0_CPU,mJ,4000\nCPU Energy,mJ,5000\nANE0,mJ,1000\nDRAM0,mJ,3000\nDCS0,mJ,2000"},
    "ultra": {
        "Energy Model": (
            f"{GPU}DIE_0_CPU Energy,mJ,2000\nDIE_1_CPU Energy,mJ,3000\n"
            "ANE0_0,mJ,400\nANE0_1,mJ,600\nDRAM0_0,mJ,1000\nDRAM0_1,mJ,2000"
        )
    },
    "m5": {
        "Energy Model": (
            f"{GPU}MCPU0_0,mJ,700\nPACC_0,mJ,4000\nCPU Energy,uJ,5e6\n"
            "ANE,mJ,1000\nANE1,mJ,-1\nANE2,ticks,9\nDRAM,mJ,3000"
        )
    },
}


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("apple") / "apple.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", built, STANDINS / "apple.c"], check=True)
    return built


@pytest.fixture
def mac(tmp_path, library, monkeypatch):
    """Sets up a stand-in Mac from the given state files, and returns the folder that holds them."""
    root = tmp_path / "mac"

    def install(name, script):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / name) if script is None else (root / name).write_text(
            f'#!/bin/sh\nexec {script} "$@"\n'
        )
        (root / name).chmod(0o755)

    def make(macmon=False, **state):
        for name in PROGRAMS.split()[: None if macmon else -1]:
            install(name, f'"{sys.executable}" -S "{STANDINS}/mac_programs.py" {os.path.basename(name)}')
        install("usr/bin/powermetrics", f'"{sys.executable}" "{STANDINS}/powermetrics_standin.py"')
        for name in LIBRARIES.split():
            install(name, None)
        (root / "state").mkdir()
        for name, content in state.items():
            (root / "state" / name).write_text(content)
        monkeypatch.setenv("MACBENCH_SYSROOT", str(root))
        monkeypatch.setenv("PATH", "/usr/bin:/bin")
        return root / "state"

    return make


def flags(server, trials=1):
    return [
        "run",
        "--url",
        server.url,
        "--scenario",
        "single",
        "--requests",
        "1",
        "--output-tokens",
        "110",
        "--warmup",
        "0",
        "--trials",
        str(trials),
        "--json",
    ]


def test_powermetrics_through_sudo_with_macmon_beside_it(mac, metronome):
    state = mac(macmon=True, sudoers="", thermal="0")
    output = cli(*flags(metronome())).stdout
    summary = json.loads(output)
    [point], found = summary["points"], summary["machine"]
    assert (found["chip"], found["gpu_cores"], found["bandwidth_gb_s"], found["os_build"]) == (
        "Apple M4 Max",
        40,
        546,
        "25B78",
    )
    assert found["cpu_cores"] == {"Performance": 12, "Efficiency": 4} and "stand_in" in codes(summary)
    assert [summary["conditions"][key] for key in ("supply", "power_mode", "adapter_w")] == ["mains", "high", "140"]
    assert "powermetrics" in point["energy"]["source"]
    assert point["energy"]["rail_w"] == pytest.approx(
        {"cpu": 5, "gpu": 15, "ane": 0, "dram": 3, "system": 41}, rel=0.03
    )
    assert (point["thermal"]["peak_temperature_c"], point["memory"]["peak_footprint_bytes"]) == (61, 5 * 10**9)
    assert "-w" in (state / "caffeinate").read_text() and "SECRET" not in output


@pytest.mark.parametrize("chip", CHIPS)
def test_ioreport_sums_each_rail_once(mac, chip):
    mac(**CHIPS[chip])
    with subprocess.Popen(
        [sys.executable, "-m", "macbench.telemetry.sensors.ioreport"], stdout=subprocess.PIPE
    ) as reader:
        samples = [json.loads(reader.stdout.readline()) for _ in range(3)]
        reader.kill()
    seconds = sum(sample["elapsed_ns"] for sample in samples) / 1e9
    watts = {rail: sum(sample["joules"][rail] for sample in samples) / seconds for rail in samples[0]["joules"]}
    assert watts == pytest.approx({"cpu": 5, "gpu": 15, "ane": 1, "dram": 3}, rel=0.03)


def test_a_stock_mac_gets_energy_without_a_password_and_its_conditions_are_flagged(mac, metronome):
    state = mac(
        supply="Battery",
        mode="lowpowermode 1",
        sysctl='{"sysctl.proc_translated": 1, "hw.model": "VirtualMac2,1"}',
        **CHIPS["max"],
    )
    summary = json.loads(cli(*flags(metronome())).stdout)
    energy = summary["points"][0]["energy"]
    assert "ioreport" in energy["source"] and not (state / "sudoers").exists()
    assert (energy["mean_w"], energy["ane_active_share"]) == pytest.approx((21, 1), rel=0.03)
    assert {"on_battery", "low_power_mode", "rosetta", "virtual_machine"} <= codes(summary)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"sysctl": '{"kern.osproductversion": "27.0"}'} | CHIPS["max"], "macOS 27"),
        ({"Energy Model": "crash,mJ,1"}, "SIGABRT"),
        ({}, "no energy counters"),
    ],
    ids=["frozen", "crash", "virtual"],
)
def test_without_a_usable_source_the_run_goes_on_and_says_why(mac, metronome, state, reason):
    mac(**state)
    done = cli(*flags(metronome("--itl-ms", 1)))
    assert json.loads(done.stdout)["points"][0]["energy"] is None
    assert reason in done.stderr and "needs sudo" in done.stderr


def test_the_password_is_asked_for_once_and_only_at_a_terminal(mac, metronome):
    state, (ours, theirs) = mac(), pty.openpty()
    with subprocess.Popen(
        [*MACBENCH, *flags(metronome(), 2)], stdin=theirs, stderr=theirs, stdout=subprocess.PIPE
    ) as process:
        threading.Thread(target=lambda: [os.read(ours, 4096) for _ in iter(process.poll, 0)], daemon=True).start()
        summary = json.load(process.stdout)
    assert (state / "sudoers").read_text() == "asked\n" and "powermetrics" in summary["points"][0]["energy"]["source"]


def test_a_trial_waits_for_the_mac_to_cool_and_a_change_of_supply_spoils_one(mac, metronome, tmp_path):
    state = mac(thermal="0")
    with subprocess.Popen(
        [*MACBENCH, *flags(metronome("--itl-ms", 20), 2), "--power", "none"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        wait_for(
            lambda: any(b"measure" in log.read_bytes() for log in tmp_path.glob("results/*/trials/001/events.jsonl"))
        )
        (state / "thermal").write_text("2")
        (state / "supply").write_text("Battery")
        assert any("thermal pressure is Heavy" in line for line in process.stderr)
        (state / "thermal").write_text("0")
        [point] = json.loads(process.communicate()[0])["points"]
    assert point["thermal"] == {"start": "Nominal", "end": "Nominal", "worst": "Heavy", "peak_temperature_c": None}
    assert "started_warm" not in codes(point) and "power_changed" in codes(point) and not point["valid"]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"asleep_ns": 9 * 10**10}, "slept"),
        ({"other_cpu_s": 20}, "machine_busy"),
        ({"swapped_bytes": 10**8}, "swapping"),
        ({"pageins": 10**6}, "thrashing"),
    ],
)
def test_disturbances_are_findings(tmp_path, change, code):
    calm = dict.fromkeys(
        ["asleep_ns", "system_used_bytes", "swap_used_bytes", "swapped_bytes", "other_cpu_s", "pageins"], 0
    )
    calm |= {"harness_rss_bytes": 1, "rss_bytes": 1}
    load = Point(prompt_tokens=10, output_tokens=100, requests=5)
    folder = simulate(
        tmp_path,
        [load],
        telemetry=lambda _, end: [Reading(t_ns=START_NS, **calm), Reading(t_ns=end, **(calm | change))],
    )
    [point] = macbench.load(folder).summary["points"]
    assert code in codes(point) and point["valid"] == (code != "slept")


def test_doctor_tries_every_source_and_reports_nothing_personal(mac):
    mac(macmon=True, thermal="1", **CHIPS["max"])
    output = cli("doctor", "--json").stdout
    checks = {check["name"]: check for check in json.loads(output)["checks"]}
    assert checks["powermetrics"]["fix"].endswith(
        r"NOPASSWD: /usr/bin/powermetrics --samplers cpu_power\,gpu_power\,thermal -f plist -b 0 -i 250"
    )
    assert "did not follow the load" in checks["ioreport"]["fix"]  # the stand-in's draw is constant
    assert (checks["Thermal pressure"]["detail"], checks["Sleep"]["status"], checks["mlx"]["status"]) == (
        "Moderate",
        "ok",
        "ok",
    )
    assert "SECRET" not in output and os.path.expanduser("~/") not in output


def test_system_memory_comes_from_vm_stat_and_sysctl(mac):
    mac()
    assert processes.system_memory() == (2**34, 1.5 * 2**20, 30 * 16384)


def test_bandwidth_depends_on_the_variant():
    assert [machine.bandwidth_gb_s("Apple M3 Max", cores) for cores in (30, 40, None)] == [300, 400, None]


@pytest.mark.apple
def test_a_real_mac_answers_every_probe():
    found = machine.identify()
    assert found.metal and found.chip.startswith("Apple") and found.os_build and machine.supply().supply
    assert darwin.thermal_pressure() and 10**7 < darwin.usage(os.getpid()).footprint_bytes < found.memory_bytes


@pytest.mark.apple
@pytest.mark.parametrize("backend", ["mlx", "llama.cpp"])
def test_a_real_mac_runs_on_metal(smol, backend):
    single(smol, backend=backend, power="auto", output_tokens=256, requests=4)
    summary = macbench.load().summary
    energy = summary["points"][0]["energy"]
    assert summary["valid"] and (summary["machine"]["virtual"] or summary["targets"][0]["engine"]["device"] == "metal")
    assert 0.5 < energy["mean_w"] < 400 if energy else "no_energy" in codes(summary)
