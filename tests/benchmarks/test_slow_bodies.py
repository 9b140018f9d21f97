import re
import sys

from benchmarks import slow_bodies


async def test_the_short_form_reports_every_body(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--rounds=1", "--bytes=20000"])
    await slow_bodies.main()
    assert len(re.findall(r"\| [24]\d\d \| \d+ ms \|", capsys.readouterr().out)) == 16
