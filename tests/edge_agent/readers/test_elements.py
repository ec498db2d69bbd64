import json
from dataclasses import astuple

import pytest

from edge_agent.errors import BadInput
from edge_agent.readers.elements import read_satellites
from scheduler.orbits import Satellite, Site
from scheduler.passes import Passes
from scheduler.times import parse_time

EPOCH = parse_time("2027-01-02T06:00Z", 0)
EXPECTED = Satellite("RELAY 1", 70001, EPOCH, 15.5, 0.0004, 51.6, 160.0, 140.0, 205.0, -0.00025)
OMM = {
    "OBJECT_NAME": "RELAY 1",
    "NORAD_CAT_ID": 70001,
    "EPOCH": "2027-01-02T06:00:00Z",
    "MEAN_MOTION": 15.5,
    "ECCENTRICITY": 0.0004,
    "INCLINATION": 51.6,
    "RA_OF_ASC_NODE": 160,
    "ARG_OF_PERICENTER": 140,
    "MEAN_ANOMALY": 205,
    "BSTAR": -0.00025,
}


def tle(number="70001", day="002"):
    lines = (
        f"1 {number}U 26001A   27{day}.25000000  .00000100  00000-0 -25000-3 0  999",
        f"2 {number}  51.6000 160.0000 0004000 140.0000 205.0000 15.50000000  100",
    )
    sums = (sum(int(c) for c in line if c.isdigit()) + line.count("-") for line in lines)
    return "".join(f"{line}{total % 10}\n" for line, total in zip(lines, sums, strict=True))


def xml(fields):
    tags = "".join(f"<{key}>{value}</{key}>" for key, value in fields.items())
    return f'<omm xmlns="urn:ccsds"><body><segment><data>{tags}</data></segment></body></omm>'


@pytest.mark.parametrize(
    "text",
    [
        "RELAY 1\n" + tle(),
        ("\ufeff# downloaded today\n0 RELAY 1   \n\n" + tle()).replace("\n", "\r\n"),
        json.dumps([OMM]),
        json.dumps({key: str(value) for key, value in OMM.items()}),
        ",".join(OMM) + "\n" + ",".join(map(str, OMM.values())),
        ";".join(OMM).lower() + "\n" + ";".join(map(str, OMM.values())).replace(".", ","),
        xml(OMM),
        "CCSDS_OMM_VERS = 2.0\n" + "".join(f"{key} = {value}\n" for key, value in OMM.items()),
    ],
)
def test_every_format_gives_the_same_satellite(write, text):
    assert read_satellites(write(text), None) == (EXPECTED,)


def test_large_catalogue_numbers(write):
    assert read_satellites(write(tle("A0000")), "100000")[0].number == 100000
    satellites = read_satellites(write(json.dumps(OMM | {"NORAD_CAT_ID": 799500001})), "799500001")
    assert Passes(satellites, Site(33, -118), 10).spans(EPOCH, EPOCH + 86400)


def test_choosing_a_satellite(write):
    path = write(f"RELAY 1\n{tle()}RELAY 10 (SPARE)\n{tle('00010')}RELAY 1\n{tle(day='001')}")
    assert read_satellites(path, "relay 1") == read_satellites(path, "70001") == (EXPECTED,)
    assert read_satellites(path, "spare")[0].number == 10
    assert len(read_satellites(path, None)) == 2
    with pytest.raises(BadInput, match=r"could be RELAY 1 \[70001\], RELAY 10"):
        read_satellites(path, "relay")
    with pytest.raises(BadInput, match="no satellite 'ISS'; it has RELAY 1"):
        read_satellites(path, "ISS")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (tle().replace("51.6", "51.7"), "line 2: the checksum"),
        (tle()[:70] + tle("70002")[70:], "70001 but line 2 of 70002"),
        (tle()[:70], "line 1: line 2 .* is missing"),
        (tle()[70:], "line 1 is missing"),
        (tle().replace("  ", " "), "line 1: .* spacing"),
        ("hello", "no orbital elements"),
        (json.dumps(OMM | {"ECCENTRICITY": 1.2}), "impossible eccentricity"),
        (json.dumps(OMM | {"BSTAR": None}), "satellite 1: there is no BSTAR"),
        (json.dumps(OMM | {"EPOCH": "2027-01-02 06:00"}), "to the second"),
        (xml(OMM | {"MEAN_ELEMENT_THEORY": "SGP4-XP"}), "only SGP4"),
        (xml(OMM)[:-3], "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a/>', "entities"),
        ("[{]", "line 1: not valid JSON"),
    ],
)
def test_refusals_name_the_cause(write, text, cause):
    with pytest.raises(BadInput, match=cause):
        read_satellites(write(text), None)


def test_real_files_agree_across_formats(cases):
    def read(name):
        return read_satellites(cases / "windows" / name, None)

    assert read("stations_omm.csv") == read("stations_omm.json")
    assert read("sample_omm.csv") == read("sample_omm.xml")
    for from_tle, from_omm in zip(read("stations.tle"), read("stations_omm.csv"), strict=True):
        assert astuple(from_tle)[1:] == pytest.approx(astuple(from_omm)[1:], abs=1e-3)


def test_a_bad_set_spoils_only_itself(cases):
    path = cases / "windows" / "vallado_2line.tle"
    for number in 5, 11801, 28626:
        assert read_satellites(path, str(number))[0].number == number
    with pytest.raises(BadInput, match="line 100: the checksum"):
        read_satellites(path, None)
