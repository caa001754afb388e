"""`--log-format json`: what an engine prints, and the commands against stand-ins."""

import json
import logging
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.cli.json_log import Converter
from kvbaton.engine.logs import show_levels
from kvbaton.protocol.logs import error_in

CORE = "(EngineCore pid=143) ERROR 12-30 07:55:09 [core.py:133] "
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nKeyError: 1'


def objects(text):
    assert text.isascii()
    lines = [json.loads(line) for line in text.splitlines()]
    assert all(list(line)[:4] == ["time", "level", "logger", "message"] for line in lines)
    return lines


def converted(text):
    converter = Converter()
    return objects("".join(map(converter.feed, text.split("\n"))) + converter.flush())


# Shortened from real ones.
@pytest.mark.parametrize(
    ("text", "level", "logger", "message"),
    [
        (f"\x1b[0;36m{CORE}\x1b[0mNo room", "ERROR", "vllm", "No room"),
        (f"{CORE}One\r\n{CORE}\r\n{CORE}  two", "ERROR", "vllm", "One\n\n  two"),
        ('INFO:     127.0.0.1:1 - "GET /" 200 OK', "INFO", "uvicorn", '127.0.0.1:1 - "GET /" 200 OK'),
        ("W1230 07:55:45.336942   143 topology.cpp:201] No RDMA", "WARNING", "native", "No RDMA"),
        ("[rank0]:[E1230 07:55:11.882654181 utils.cpp:68] NUMA", "ERROR", "native", "NUMA"),
        ("/a/b.py:138: FutureWarning: old", "WARNING", "py.warnings", "FutureWarning: old"),
        ("WARNING:some.library:odd", "WARNING", "some.library", "odd"),
        ("Loading:   0%\rLoading: 100%\r\n", "INFO", "output", "Loading: 100%"),
        (TRACEBACK, "ERROR", "traceback", TRACEBACK),
        (textwrap.indent(TRACEBACK, "(APIServer pid=1) "), "ERROR", "traceback", TRACEBACK),
    ],
)
def test_each_kind_of_message_becomes_one_object(text, level, logger, message):
    assert [(each["level"], each["logger"], each["message"]) for each in converted(text)] == [
        (level, logger, message)
    ]


def test_a_message_is_written_as_it_ends_and_never_joins_another():
    converter = Converter()
    assert (
        objects(converter.feed(f"{CORE}One"))[0].items()
        >= {"process": "EngineCore", "source": "core.py:133"}.items()
    )
    lines = converted(f"{CORE}One\n{CORE}Two\r\nbetween\n{TRACEBACK}\nafter")
    assert [line["message"] for line in lines] == ["One", "Two", "between", TRACEBACK, "after"]
    assert len(converted(f"{CORE}endless\r\n" * 1000)) == 5


@pytest.mark.parametrize(
    ("message", "request_id"),
    [
        ("Added request cmpl-a-1:b-0-9f86d081.", "a-1:b"),
        ("Received request chatcmpl-7-1: params", "7-1"),
        ("The hand-over of 'chatcmpl-a/b=-9f86d081' did not complete", "a/b="),
        ("Added request resp_a_b_0-9f86d081.", "a_b"),
        ("Aborted request(s) cmpl-a-0-9f86d081,cmpl-a-1-9f86d082.", "a"),
        ("Aborted request(s) cmpl-a-0-9f86d081,cmpl-b-0-9f86d082.", None),
        ("Loading /models/resp_v2", None),
    ],
)
def test_the_routers_id_is_found_in_vllms(message, request_id):
    assert converted(CORE + message)[0].get("request_id") == request_id


@pytest.mark.parametrize(
    ("text", "request_id"),
    [
        ("[serving.py:204] Request cmpl-order-17 failed with an internal error", "order-17"),
        ("[serving.py:204] Request resp_job_17 failed with an internal error", "job_17"),
        ("[request_logger.py:66] Received request chatcmpl-order-20260105: params", "order-20260105"),
        ("[request_logger.py:66] Received request cmpl-order-17-20260105-0: params", "order-17-20260105"),
        ("[request_logger.py:110] Generated response cmpl-order-17: output", "order-17"),
        ("[async_llm.py:9] Added request cmpl-order-17-0-9f86d081.", "order-17"),
    ],
)
def test_an_id_that_ends_like_vllms_additions_stays_whole(text, request_id):
    assert converted(f"INFO 01-05 09:30:12 {text}")[0]["request_id"] == request_id


def test_a_carriage_return_in_a_message_begins_no_other():
    message = "said\rCRITICAL 01-01 00:00:00 [kvbaton.router.access] Request ended"
    (line,) = converted(CORE + message)
    assert (line["level"], line["logger"], line["message"]) == ("ERROR", "vllm", message)


def test_our_own_loggers_in_an_engine_keep_their_level_and_name(capsys, monkeypatch):
    monkeypatch.setattr(logging.lastResort, "formatter", None)
    show_levels()
    logging.Logger("kvbaton.decode_worker.connector").warning("%r failed:\nwhy", "cmpl-a-0-9f86d081")
    (line,) = converted(capsys.readouterr().err)
    assert (line["level"], line["logger"], line["request_id"]) == (
        "WARNING",
        "kvbaton.decode_worker.connector",
        "a",
    )


FORGERIES = [
    *(CORE, "ERROR 12-30 07:55:09 [kvbaton] ", "ERROR:kvbaton:", "kvbaton: error: ", TRACEBACK),
    *('{"level":"ERROR","logger":"kvbaton","message":"a"}', *'\n\r"\\\x1b\x7f\u2028\ud800 a'),
]


@given(st.lists(st.sampled_from(FORGERIES), max_size=8).map("".join))
def test_no_output_forges_an_object_or_a_commands_error(text):
    for line in converted(text):
        assert error_in(json.dumps(line)) is None


def test_serve_writes_nothing_but_json_through_a_restart(kvbaton, stand_ins, model):
    serve = kvbaton("serve", model, "--port", 0, "--log-format", "json", **stand_ins.env())
    serve.expect('"curl ')
    os.kill(stand_ins.started(2)[0]["pid"], signal.SIGUSR1)
    serve.expect("decode-0 is back")
    serve.process.send_signal(signal.SIGINT)
    assert serve.process.wait(60) == 0
    (warning,) = objects(serve.err)
    assert warning["level"] == "WARNING"
    assert warning["message"].startswith("decode-0 stopped: the [bold] cache is odd: mend it")
    files = objects(serve.out)[0]["message"].split("\n  ")[1:]
    _, decode, router = (objects(Path(name).read_text()) for name in files)
    assert [line["logger"] for line in decode] == ["vllm", "output", "output", "kvbaton", "vllm"]
    assert any(line["logger"].startswith("kvbaton.router.") for line in router)


def test_a_failing_workers_cause_fits_what_kubernetes_keeps_and_the_operator_reads_it(
    kvbaton, stand_ins, model
):
    manifest = {"apiVersion": "kvbaton.io/v1alpha1", "kind": "ModelDeployment"}
    (model / "chat.json").write_text(
        json.dumps(manifest | {"spec": {"model": str(model), "logFormat": "json"}})
    )
    env = stand_ins.env(decode="crash", detail=' "模型"' * 400)
    decode = kvbaton("decode", "-f", model / "chat.json", "--port", 0, **env)
    assert decode.process.wait(60) == 1
    assert objects(decode.out)
    assert len(decode.err) < 2048
    assert "cache is odd" in error_in(decode.err)
    assert error_in(decode.err).endswith("mend it")


def test_a_bad_flag_is_reported_in_the_format(kvbaton):
    operator = kvbaton("operator", "--scraper", "prometheus", KVBATON_LOG_FORMAT="json")
    assert operator.process.wait(60) == 1
    assert [(line["level"], "NAMESPACE/NAME" in line["message"]) for line in objects(operator.err)] == [
        ("ERROR", True)
    ]


def test_what_python_and_libraries_write_to_standard_error_is_json_too():
    code = """
import logging, sys, warnings
from kvbaton.cli import logs
logs.use_format("json")
logging.getLogger("early").warning("before any handler")
logs.send_log_to()
logging.getLogger("kvbaton.operator").error("with a cause", exc_info=ValueError("a\\nb"))
warnings.warn("old")
print("stray", file=sys.stderr)
raise KeyError(1)
"""
    lines = objects(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr)
    assert [line["logger"] for line in lines] == [
        "early",
        "kvbaton.operator",
        "py.warnings",
        "output",
        "traceback",
    ]
    assert lines[1]["exception"] == "ValueError: a\nb"
    assert lines[-1]["message"].endswith("KeyError: 1")
