import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

from burnish.core.device import Ceilings
from burnish.core.nouns import Candidate
from burnish.store.database import Store
from burnish.store.journal import Journal, Run, Trial, write_trial
from burnish.store.memory import Memory
from burnish.store.shelf import Shelf

WRITER = """
import itertools, sys
from burnish.store.journal import Journal, Run, Trial, write_text, write_trial
journal, run = Journal(), Run("problem", "", {}, {"seed": sys.argv[1]})
with journal.writing(run, print):
    for number in itertools.count(len(journal.trials(run.key))):
        with journal.transaction() as connection:
            write_trial(connection, run.key, Trial(number=number, source=write_text(connection, f"n = {number}")))
        print(number, flush=True)
        input()
"""


def test_two_writers_that_are_killed_lose_no_trial_and_repeat_none(home):
    told = {"a": [], "b": []}
    for lines in (3, 8):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        writers = {seed: subprocess.Popen([sys.executable, "-c", WRITER, seed], **pipes) for seed in told}
        for writer in writers.values():
            print("\n" * 30, file=writer.stdin, flush=True)
        for seed, writer in writers.items():
            told[seed] += [int(writer.stdout.readline()) for _ in range(lines)]
            writer.kill()
            told[seed] += map(int, writer.stdout.read().split())
            writer.communicate()
    journal = Journal()
    assert journal.rows("PRAGMA integrity_check") == [("ok",)] and len(journal.runs()) == 2
    for run in journal.runs():
        trials, numbers = journal.trials(run.key), told[run.method["seed"]]
        assert [journal.text(trial.source) for trial in trials] == [f"n = {each}" for each in range(len(trials))]
        assert len(set(numbers)) == len(numbers) and max(numbers) < len(trials)


def test_a_second_writer_of_one_run_waits_for_the_first(home):
    journal, run, events, waiting = Journal(), Run("problem", "", {}, {}), [], threading.Event()

    def second():
        with journal.writing(run, waiting.set):
            events.append("second")

    with journal.writing(run, print):
        (thread := threading.Thread(target=second)).start()
        assert waiting.wait(60)
        events.append("first")
    thread.join()
    assert events == ["first", "second"]


def test_a_store_made_before_searches_gains_their_tables_and_keeps_its_rows(home):
    Store("one").save_ceilings(Ceilings(1.0, {}))
    with closing(sqlite3.connect(home / "store.sqlite")) as connection:
        assert {name for (name,) in connection.execute("SELECT tbl_name FROM sqlite_master")} == {
            "ceilings",
            "outcomes",
        }
    assert (Journal().runs(), Memory().recall({"fp32"}), Shelf("one").kept()) == ([], [], {})
    assert Store("one").ceilings() == Ceilings(1.0, {}) and Journal().rows("PRAGMA user_version") == [(1,)]


def test_a_kept_winner_is_of_one_machine_until_it_is_forgotten(home):
    Shelf("one").keep("region", winner := Candidate("kept", "kernel", "def forward(): ..."))
    assert (Shelf("one").kept(), Shelf("two").kept()) == ({"region": winner}, {})
    Shelf("one").forget("region")
    assert Shelf("one").kept() == {}


def test_a_run_among_100_000_trials_is_read_and_extended_quickly(home):
    journal, runs = Journal(), [Run("problem", "", {"problem": each}, {}) for each in range(2)]
    for run in runs:
        with journal.writing(run, print), journal.transaction() as connection:
            for number in range(100):
                write_trial(connection, run.key, Trial(number=number, status="accepted", speedup=1 + number), {"a": 1})
    copies = """
        WITH RECURSIVE copies (n) AS (SELECT 1 UNION SELECT n + 1 FROM copies WHERE n < 1000)
        INSERT INTO trials SELECT run, number + 100 * n, score, json, report FROM trials, copies WHERE run = ?
    """
    journal.rows(copies, runs[0].key)
    assert journal.rows("SELECT count(*) FROM trials") == [(100_200,)]
    started = time.process_time()  # which other programs' load does not add to
    for number in range(100, 120):
        with Journal().transaction() as connection:
            write_trial(connection, runs[1].key, Trial(number=number))
        assert len(journal.trials(runs[1].key)) == number + 1
        assert journal.best(runs[1].contest)[0][1].speedup == 100 and journal.report(runs[0].key, 99_999) == {"a": 1}
    assert journal.best(runs[0].contest)[0][1].speedup == 100
    assert time.process_time() - started < 2
