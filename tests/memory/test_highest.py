"""From the probes' news to the line and the variables of the peak."""

from leanloop.memory.highest import Highest, Reading

MIB = 2**20
MAIN, WORKER = 1, 2


def tell(highest, held, levels, *news):
    levels = {pid: mib * MIB for pid, mib in levels.items()}
    highest.update(news, Reading(held * MIB, levels))


def born(pid, mib):
    return {"pid": pid, "is_worker": pid == WORKER, "settled": 0, "level": mib * MIB}


def high(pid, mib, function, dips=0):
    return {"pid": pid, "high": (mib * MIB, function, f"{function}.py:1", dips)}


def look(pid, mib, function=None, dips=0, **variables):
    about = {"what": "a tensor", "location": None}
    largest = [about | {"expression": name, "bytes": n * MIB} for name, n in variables.items()]
    return {"pid": pid, "look": (mib * MIB, largest, function, dips)}


def answer(highest):
    peak = highest.peak(0, "")
    return peak["bytes"] / MIB, peak["function"], [each["expression"] for each in peak["largest"]]


def test_a_rise_that_only_the_probe_saw_before_the_kill_counts():
    tell(highest := Highest(MAIN), 300, {MAIN: 300}, born(MAIN, 300), look(MAIN, 300, model=90))
    tell(highest, 300, {MAIN: 300}, high(MAIN, 1300, "rank"), look(MAIN, 1300, matrix=990))
    assert answer(highest) == (1300, "rank", ["matrix"])


def test_the_line_that_made_the_rise_is_named_and_not_those_that_ran_on_top_of_it():
    tell(highest := Highest(MAIN), 900, {MAIN: 900}, born(MAIN, 300), high(MAIN, 900, "load"))
    tell(highest, 902, {MAIN: 902}, high(MAIN, 902, "train"))
    assert answer(highest)[:2] == (902, "load")


def test_a_worker_is_blamed_for_its_spike_even_if_the_main_process_rises_on_top_of_it():
    levels = {MAIN: 2000, WORKER: 2000}
    tell(highest := Highest(MAIN), 2000, levels, born(MAIN, 2000), born(WORKER, 2000))
    tell(highest, 2500, levels | {WORKER: 2500}, high(WORKER, 2500, "decode"))
    tell(highest, 2600, {MAIN: 2100, WORKER: 2500}, high(MAIN, 2100, "step"))
    assert answer(highest)[:2] == (2600, "decode") and highest.peak(0, "")["process"] == "worker"


def test_the_trees_peak_may_come_below_the_main_processs_own():
    news = born(MAIN, 300), high(MAIN, 1000, "load"), look(MAIN, 1000, raw=700)
    tell(highest := Highest(MAIN), 400, {MAIN: 400}, *news)
    tell(highest, 900, {MAIN: 400, WORKER: 900}, born(WORKER, 900))
    news = high(MAIN, 700, "validate"), look(MAIN, 700, outputs=300)
    tell(highest, 900, {MAIN: 400, WORKER: 900}, *news)
    assert answer(highest) == (1200, "validate", ["outputs"])


def test_a_variable_from_before_a_dip_is_said_to_be_earlier_until_there_is_a_newer_look():
    news = born(MAIN, 10), high(MAIN, 600, "load"), look(MAIN, 600, "load", raw=590)
    tell(highest := Highest(MAIN), 10, {MAIN: 10}, *news, high(MAIN, 640, "train", dips=1))
    assert "earlier, in load(): raw" in highest.peak(0, "")["message"]
    tell(highest, 10, {MAIN: 10}, look(MAIN, 640, "train", dips=1, activations=300))
    assert answer(highest) == (640, "train", ["activations"])
