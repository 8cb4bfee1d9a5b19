"""Dependencies' insides are used in one module, and each use has a test that fails without it."""

import ast
import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
from kafka import KafkaConsumer

from tests.support.events import rejection
from tests.support.pipeline import run
from tests.support.services import ROOT
from throttlewatch.events import decoder, encode_lines
from throttlewatch.events.delivery.kafka_url import KafkaUrl
from throttlewatch.ingest.partitions import create_topic

EXITING = """
import atexit, sys
from tests.support.events import rejection
from throttlewatch.events.delivery import open_sink

sink = open_sink(sys.argv[1])
atexit.register(lambda: (sink.send([rejection(client="last")]), sink.close()))
sink.send([rejection(client="first")])
assert sink.wait_delivered(60)
"""


def test_each_workaround_names_a_test_that_exists():
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    module = ast.parse((ROOT / "throttlewatch/workarounds.py").read_text("utf-8"))
    for function in module.body:
        if isinstance(function, ast.FunctionDef) and not function.name.startswith("_"):
            named = re.findall(r"\btest_\w+\b(?!\.py)", ast.get_docstring(function))
            assert named, function.name
            assert [name for name in named if f"def {name}(" not in tests] == []


@pytest.mark.long
def test_a_command_that_stores_events_loads_neither_numpy_nor_pandas(tmp_path):
    (tmp_path / "events.jsonl").write_bytes(encode_lines([rejection()]))
    done = run("import", "events.jsonl", cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\w+)\.", done.stderr, re.MULTILINE))
    assert imported & {"pyarrow", "numpy", "pandas"} == {"pyarrow"}


def test_a_process_that_exits_delivers_its_last_events_to_kafka(kafka_url):
    url = KafkaUrl.parse(kafka_url)
    create_topic(url, 1)
    subprocess.run([sys.executable, "-c", EXITING, kafka_url], cwd=ROOT, check=True)
    with closing(KafkaConsumer(url.topic, auto_offset_reset="earliest", **url.client_options)) as consumer:
        records = []
        while not records or records[-1].offset + 1 < consumer.highwater(*consumer.assignment()):
            records += [record for each in consumer.poll(1000).values() for record in each]
    assert [decoder.decode(record.value).client for record in records] == ["first", "last"]
