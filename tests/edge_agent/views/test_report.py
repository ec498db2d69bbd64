import base64
import hashlib
import math
import re
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

from edge_agent.views.outlook import Outlook
from edge_agent.views.report import history, page
from scheduler.units import DAY, HOUR
from store import outbox, schema
from tests.edge_agent.relay.steps import pass_down, pass_up, send
from tests.edge_agent.views.seeding import (
    add_agent,
    add_alert,
    add_bundles,
    add_fleet,
    add_versions,
)
from tests.support import Bench


class Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag == "meta":
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def parsed(text):
    reader = Reader()
    reader.feed(text)
    root = reader.tree.close()
    for path in root.iter("path"):
        assert re.fullmatch(r"[MVHhvz\d. -]+", path.get("d")), "a browser would stop drawing here"
    return root


def report(home):
    with home.read() as tx:
        return parsed(page.render(history.gather(Outlook.of(home, tx))))


def text_of(element):
    return "".join(element.itertext())


def rows_in(root, heading):
    (section,) = (each for each in root.iter("section") if each.findtext("h2") == heading)
    return [list(map(text_of, row)) for row in section.iterfind(".//tbody/tr")]


def found_long_ago(home):
    with home.write() as tx:
        tx.update(schema.versions, {"number": 0}, created_at=home.clock().wall - 100 * DAY)


def test_the_command_writes_a_private_page_of_a_real_round(cli, bench, tmp_path):
    bench.round(bench.agent(records=200))
    cli(bench.hub, "hub", "report", "--out", tmp_path / "fleet.html")
    root = parsed((tmp_path / "fleet.html").read_text(encoding="utf-8"))
    assert rows_in(root, "Agents and budgets")[0][:5] == ["truck", "0", "1", "0", "59"]
    assert "no held-out set" in text_of(root)
    assert (tmp_path / "fleet.html").stat().st_mode & 0o077 == 0
    missing = tmp_path / "no" / "fleet.html"
    assert str(missing) in cli(bench.hub, "hub", "report", "--out", missing, status=2)
    assert "for a hub" in cli(tmp_path / "truck", "hub", "report", "--out", missing, status=2)


def test_whatever_a_name_or_reason_says_it_stays_text_and_nothing_is_fetched(bench):
    markup = """</td></svg></style><script>x()</script><img src="a" onerror='b'>&amp;<!--"""
    peer_id = add_agent(
        bench.hub,
        f"name {markup}",
        [{"state": "refused", "reason": f"reason {markup}"}],
        alert=f"fault {markup}",
    )
    add_versions(
        bench.hub, [0.2, 0.4], f"measure {markup}", lambda _: [[f"class {markup}", 3, 0.5]]
    )
    add_alert(bench.hub, f"kind {markup}", f"alert {markup} \N{RIGHT-TO-LEFT OVERRIDE}", peer_id)
    root = report(bench.hub)

    for source in ("name", "reason", "fault", "measure", "class", "kind", "alert"):
        assert f"{source} {markup}" in text_of(root)
    assert "\N{RIGHT-TO-LEFT OVERRIDE}" not in text_of(root)
    assert not {each.tag for each in root.iter()} & {"script", "img", "link", "a", "iframe"}
    assert not {key for each in root.iter() for key in each.attrib} & {
        "src",
        "href",
        "onerror",
        "style",
    }
    (style,) = (each.text for each in root.iter("style"))
    assert not re.search(r"url\(|@import", style)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = root.find("head/meta[@http-equiv='Content-Security-Policy']").get("content")
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")


def test_a_hub_with_nothing_yet_says_so(bench):
    text = text_of(report(bench.hub).find("body"))
    assert "No agent is enrolled" in text
    assert "no held-out set" in text


def test_bytes_are_those_of_bundles_known_to_have_arrived_in_the_period(bench):
    found_long_ago(bench.hub)
    now, truck = bench.clock.wall, add_agent(bench.hub, "truck")
    received = [(now - 20 * DAY, 50_000), (now - 3 * DAY, 100), (now, 20), (now + DAY, 70_000)]
    sent = [(now - HOUR * 5, 300, "delivered"), (now - DAY, 9000, "superseded")]
    add_bundles(bench.hub, truck, received, sent)
    root = report(bench.hub)
    assert rows_in(root, "Contacts and bytes")[0][-2:] == ["120 B", "300 B"]
    assert root.find(".//svg[@class='strip']/path[@class='fill']").get("d").count("M") == 3
    assert "Since 2027-01-01 08:00Z. " in text_of(root)


def test_the_period_goes_back_only_as_far_as_the_store_keeps_every_bundle(bench, monkeypatch):
    found_long_ago(bench.hub)
    monkeypatch.setattr(outbox, "KEPT_HISTORY", 2)
    now, truck = bench.clock.wall, add_agent(bench.hub, "truck")
    sent = [(now - days * DAY, 100, "delivered") for days in (9, 2, 1)]
    add_bundles(bench.hub, truck, [(now - 5 * DAY, 7), (now, 1)], sent)
    root = report(bench.hub)
    assert rows_in(root, "Contacts and bytes")[0][-2:] == ["1 B", "100 B"]
    assert "Since 2027-01-13 08:30Z, which is as far back" in text_of(root)


@pytest.mark.parametrize(
    "scores", [[0.5], [0.0, 0.0], [2e9, 3e-9], [-4.0, None, math.inf, -1.0], [1.0, 1.0 + 1e-15]]
)
def test_any_scores_and_measures_are_drawn_inside_their_charts(bench, scores):
    add_versions(bench.hub, scores, "loss", lambda n: [["a", 2, scores[n]], ["b", 0, math.nan]])
    add_agent(
        bench.hub, "truck", [{"norm": score and abs(score), "effect": score} for score in scores]
    )
    root = report(bench.hub)
    assert "lower is better" in text_of(root)
    lines = [path.get("d") for path in root.iter("path") if path.get("class") == "line"]
    assert len(lines) == 4
    assert all(0 <= int(place) <= 1000 for line in lines for place in line[1:].split())


def test_a_long_history_keeps_its_one_bad_version_and_puts_trouble_first(bench):
    scores = [0.0 if number == 1777 else 1.0 for number in range(3000)]
    add_versions(
        bench.hub, scores, classes=lambda _: [[f"c{n}", 4, 1 - n / 200] for n in range(120)]
    )
    add_fleet(bench.hub, 120, days=5)
    root = report(bench.hub)

    heights = root.find(".//figure//path[@class='line']").get("d").split()[1::2]
    assert len(heights) < 1100
    assert heights.count("1000") == 1
    classes, agents = rows_in(root, "Model"), rows_in(root, "Agents and budgets")
    assert (len(classes), classes[0][0], len(agents)) == (120, "c119", 120)
    first = [row[0] for row in agents[:3]]
    assert first == ["truck-1 distrusted", "truck-101 distrusted", "truck-0"]
    assert "100 more agents" in [text_of(each) for each in root.iter("summary")]


def test_both_views_work_on_a_relay_and_on_the_hub_above_it(cli, tmp_path):
    bench = Bench(tmp_path, real_time=True)
    relay = bench.relay()
    truck = bench.agent(hub=relay)

    def tallies():
        status = cli(relay, "hub", "status", "--json")
        (agent,) = status["agents"]
        return status["round"]["updates"], agent["updates_relayed"], agent["updates_counted"]

    send(bench, truck, relay)
    assert tallies() == (1, 0, 0)
    assert "waits to be summed for the hub above" in cli(relay, "hub", "status")
    pass_up(bench, relay)
    assert tallies() == (0, 1, 0)
    bench.aggregate()
    pass_down(bench, relay, truck)
    assert tallies() == (0, 0, 1)

    below, above = report(relay), report(bench.hub)
    assert [row[0] for row in rows_in(below, "Contacts and bytes")] == ["truck"]
    assert "The top hub's report has their scores" in text_of(below)
    assert [row[0] for row in rows_in(above, "Agents and budgets")] == ["relay relay"]
