"""Five kinds of fleet under every fault. The seed picks each one's pace, links and sizes."""

import random

from edge_agent.settings import validated
from edge_agent.simulator.fleet import fleet_of
from edge_agent.simulator.scenario import Faults, Scenario
from edge_agent.simulator.sticks import Fate

ROUGH = {"loss": 0.15, "burst": 3, "duplication": 0.1, "reordering": 0.1, "missed_windows": 0.15}
CALM = dict.fromkeys(Faults.model_fields.keys() - {"until"}, 0)
DAYS_BETWEEN_CONTACTS = (0.5, 2, 4, 1, 3, 4, 2, 3)
FAULTS_A_CONTACT = {
    **dict.fromkeys(CALM, 0.15),
    **dict.fromkeys(map(str, Fate), 0.12),
    "restarts": 0.5,
    "cuts": 0.3,
    "lost_receipts": 0.3,
    "strangers": 0.3,
    "round_restarts": 0.25,
    "round_dropouts": 0.1,
    "rotations": 0.1,
}
ORDERS = [
    {"from": "2d", "for": "1d"},
    {"level": "restricted", "from": "3d", "for": "1d", "bytes_per_hour": "3kB"},
]


def windows(every, **more):
    return [{"length": "10m", "every": every, "rate": "9.6kbit", **more}]


class Fleets:
    """Each kind is a method. Times are in contacts, so that every pace tells the same story."""

    def __init__(self, kind, seed):
        self.chance = random.Random(f"{kind} {seed}")
        self.pace = DAYS_BETWEEN_CONTACTS[seed % len(DAYS_BETWEEN_CONTACTS)]

    def after(self, contacts):
        return f"{contacts * self.pace}d"

    def radio(self, **more):
        link = self.chance.choice([ROUGH, {"loss": 0.05}, {"round_trip": "2s"}])
        return {"windows": windows(self.after(1)), "link": link} | more

    def on_foot(self, **more):
        return {"courier_every": self.after(1)} | more

    def listener(self, announced=False, **more):
        silence = {"from": self.after(self.chance.choice([2.5, 4.5])), "announced": announced}
        return self.radio(link={"loss": self.chance.choice([0, 0.1, 0.2])}, emcon=[silence]) | more

    def plain(self):
        always = {
            "windows": [{"always": True, "rate": "256kbit"}],
            "emcon": [{"for": "3h", "every": "1d"}],
            "records_per_day": 20,
        }
        third = self.radio(**always) if self.pace <= 1 else self.radio(count=2)
        revoked = self.radio(revoked_at=self.after(4))
        return {"agents": [self.radio(count=2, emcon=ORDERS), third, revoked]}

    def courier(self):
        both = self.on_foot(**self.listener())
        revoked = self.on_foot(revoked_at=self.after(4))
        return {"agents": [self.on_foot(count=3), both, self.on_foot(**self.radio()), revoked]}

    def receive_only(self):
        announced = self.listener(announced=self.pace <= 1)
        return {"agents": [self.radio(count=2), self.listener(count=3), announced]}

    def relay(self):
        ship = self.radio(name="ship", emcon=ORDERS, windows=windows(self.after(1), first="1h"))
        camp = self.chance.choice([self.on_foot, self.radio])(name="camp")
        return {
            "relays": [ship, camp | {"relay": self.chance.choice([None, "ship"])}],
            "agents": [
                self.radio(count=2, relay="camp"),
                self.radio(relay="ship"),
                self.on_foot(relay="ship"),
                self.listener(relay="ship"),
                self.radio(relay=self.chance.choice([None, "ship"]), revoked_at=self.after(4)),
            ],
        }

    def secure(self):
        fifth = self.chance.choice([self.on_foot(), self.radio(revoked_at=self.after(6))])
        return {
            "settings": {"aggregation": {"secure": True}},
            "agents": [self.radio(count=2), self.radio(count=2), fifth],
        }


KINDS = ("plain", "courier", "receive_only", "relay", "secure")


def scenario(kind, seed, stormy_contacts, calm_contacts):
    fleets = Fleets(kind, seed)
    fields = getattr(fleets, kind)()
    rates = {fault: rate / fleets.pace for fault, rate in FAULTS_A_CONTACT.items()}
    # Few records and steps, since the time is better spent on contacts.
    groups = enumerate(fields["agents"])
    fields |= {
        "days": (stormy_contacts + calm_contacts) * fleets.pace,
        "model": {"parameters": fleets.chance.choice([500, 2000, 8000])},
        "settings": {"training": {"steps": 2}} | fields.get("settings", {}),
        "agents": [{"name": f"group{number}", "records": 200} | group for number, group in groups],
        "faults": {"until": fleets.after(stormy_contacts)} | rates,
    }
    return validated(Scenario, fields, kind)


def run(plan, seed):
    with fleet_of(plan, seed) as fleet:
        return fleet.run()
