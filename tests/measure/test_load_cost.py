import time

from lightning_dataperf.measure.load_cost import LoadTimer


def test_sleep_is_blocked_time_and_work_is_cpu_time():
    probe = LoadTimer()
    time.sleep(0.05)
    asleep = probe.cost()
    probe, until = LoadTimer(), time.thread_time() + 0.05
    while time.thread_time() < until:
        pass
    working = probe.cost()
    assert asleep.blocked_s > 0.04 > asleep.cpu_s
    assert working.cpu_s > 0.04
