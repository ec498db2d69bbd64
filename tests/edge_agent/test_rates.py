import pytest

from edge_agent import rates
from edge_agent.settings import Settings


@pytest.mark.parametrize(("parameters", "rate"), [(650, 2.0), (26_010, 1.0), (10**6, 1.0)])
def test_with_plenty_of_records_only_a_small_model_takes_longer_steps(parameters, rate):
    assert rates.learning_rate(Settings(), parameters, noise_multiplier=0.1, batch=256) == rate


def test_a_small_models_noise_grows_up_to_a_limit():
    def relative(parameters):
        return rates.planned_noise(Settings(), parameters) * parameters**0.25

    grown = [relative(parameters) / relative(10**6) for parameters in (26_000, 6500, 100)]
    assert grown == pytest.approx([1, 2, 2.5])
